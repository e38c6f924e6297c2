"""The limits of `rlhf serve-reward`. Each test takes the place of the scoring thread, and so sees the queue."""

import json
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from unittest.mock import Mock

import httpx
import pytest
import uvicorn

import rlhf
from rlhf.config.rewards import ServerSettings
from rlhf.rewards import endpoint, server
from rlhf.rewards.conventions import Case
from rlhf.rewards.protocol import Context, Job
from rlhf.rewards.scorer import WeightedScore


@pytest.mark.parametrize("host", ["0.0.0.0", "", "0"])
def test_serving_beyond_loopback_needs_a_token_or_a_waiver(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", bind := Mock())
    with pytest.raises(rlhf.UsageError, match=r"--token_env .* --allow_no_token"):
        server._listen(ServerSettings(host=host))
    assert not bind.called
    for allowed in ({"token_env": "KEY"}, {"allow_no_token": True}, {"host": "localhost"}):
        server._listen(ServerSettings(**{"host": host} | allowed))
    assert [call.args[0][0] for call in bind.call_args_list] == ["0.0.0.0", "0.0.0.0", "127.0.0.1"]


@contextmanager
def listening(**settings):
    jobs = SimpleQueue()
    application = endpoint.Endpoint(jobs, None, ServerSettings(**settings)).application()
    running = uvicorn.Server(uvicorn.Config(application, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address, jobs
        finally:
            running.should_exit = True
            thread.join()


def post(address, body, **headers):
    content = body if isinstance(body, str) else json.dumps(body)
    headers["Content-Type"] = "application/json"
    url = f"http://127.0.0.1:{address[1]}/get_reward"
    return httpx.post(url, content=content, headers=headers, trust_env=False, timeout=30)


def partial_request(address, body, length=None):
    """A client that has sent `body`, of the `length` that it has announced."""
    client = socket.create_connection(address, timeout=30)
    head = "POST /get_reward HTTP/1.1\r\nHost: a\r\nContent-Type: application/json"
    client.sendall(f"{head}\r\nContent-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return client


def answer(job):
    job.result.set_result([WeightedScore(float(len(case.completion)), {}, []) for case in job.cases])


def test_an_oversized_request_is_refused_before_it_is_queued():
    ragged = [{"prompt": "", "completion": "", "columns": {f"c{row}": 0}} for row in range(100)]
    wide = {"prompt": "", "completion": "", "columns": dict.fromkeys(range(1001))}
    with listening(max_request_episodes=100) as (address, jobs):
        assert post(address, {"query": [""] * 101}).status_code == 413
        assert "different columns" in post(address, {"episodes": ragged}).text
        assert "1000 columns" in post(address, {"episodes": [wide]}).text
        assert "values" in post(address, {"query": ["a"], "labels": [[[0] * 1000] * 1000]}).text
        for body in ('{"query": ["a"], "labels": [' + "[" * 900 + "]" * 901 + "}", "[]", '{"query": [1]}', ""):
            assert post(address, body).status_code == 400
        assert post(address, {"query": ["a"]}, Origin="http://page.invalid").status_code == 403
        with partial_request(address, "{", 10**9) as client:
            assert b" 413 " in client.recv(99)
        assert jobs.empty()


def test_a_large_request_takes_turns_with_a_small_one():
    with listening(batch_size=2) as (address, jobs), ThreadPoolExecutor() as pool:
        large = pool.submit(post, address, {"query": ["a", "bb", "ccc"]})
        first = jobs.get(timeout=30)
        small = pool.submit(post, address, {"query": ["dddd"]})
        answer(jobs.get(timeout=30))
        assert small.result().json()["rewards"] == [4]
        answer(first)
        answer(jobs.get(timeout=30))
        assert len(first.cases) == 2 and large.result().json()["rewards"] == [1, 2, 3]


def test_a_client_that_stalls_or_leaves_costs_nothing_more(monkeypatch, caplog):
    monkeypatch.setattr(endpoint, "LARGEST_REQUESTS_HELD", 1)
    body = json.dumps({"query": ["a" * 600]})
    with listening(max_request_mb=0.001) as (address, jobs):
        partial_request(address, "{", 99).close()
        with partial_request(address, body):
            job = jobs.get(timeout=30)
            assert post(address, body).status_code == 503
        deadline = time.monotonic() + 30
        while not job.result.cancelled() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert job.result.cancelled()
        monkeypatch.setattr(endpoint, "SECONDS_TO_SEND", 0.1)
        with partial_request(
            address, body, 999
        ) as client:  # not 503, so the bytes of those that have left are free again
            assert b" 408 " in client.recv(99)
    assert not any(record.exc_info for record in caplog.records)


def test_one_clients_mistake_fails_no_other_in_its_batch():
    def weighted_scores(cases, _):
        if any(case.completion == "bad" for case in cases):
            raise rlhf.UsageError("a wrong count")
        return [case.completion for case in cases]

    jobs = SimpleQueue()
    good, bad = (Job((Context(), ()), [Case("", text, [], {})], Future()) for text in ("good", "bad"))
    jobs.put(good)
    jobs.put(bad)
    server._score_what_waits(jobs, Mock(classifiers=[], weighted_scores=weighted_scores), 8)
    assert good.result.result() == ["good"] and isinstance(bad.result.exception(), rlhf.UsageError)
