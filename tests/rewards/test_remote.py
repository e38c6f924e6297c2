"""Rewards over HTTP: against a local server that misbehaves, and against `rlhf serve-reward`."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

import rlhf
from rlhf.config.rewards import RewardEntry
from rlhf.episode import Prompt
from rlhf.rewards.remote import Remote
from tests import launching, tiny
from tests.rewards.test_rewards import scored

SECRET = "sk-very-secret"


@contextmanager
def server(answer):
    """`answer(body, headers)` gives a status, a body and any headers, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
            with suppress(OSError):
                if reply:
                    status, body, *headers = reply
                    self.send_response(status)
                    for name, value in [*headers, ("Content-Type", "application/json")]:
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        running.url = f"http://127.0.0.1:{running.server_port}/get_reward"
        yield running
        running.shutdown()


def entry(url, **kwargs):
    return {"spec": url, "timeout": 60, "kwargs": {"retries": 1, "backoff": 0} | kwargs}


def texts(body):
    return [episode["completion"] for episode in body["episodes"]]


TROUBLE = {
    "500": (500, "oops"),
    "garbage": (200, "<html>"),
    "words": (200, {"rewards": ["1"]}),
    "too few": (200, {"rewards": []}),
    "nan": (200, '{"rewards": [NaN]}'),
    "hangs up": None,
    "stalls": None,
    "too large": (413, "too large"),
    "endless": (200, " " * 2000 + '{"rewards": [1]}'),
    "nested": (200, "[" * 990),
}


@pytest.mark.parametrize("kind", TROUBLE)
def test_pitfall_8_a_completion_that_breaks_the_server_gets_the_lowest_score(kind, monkeypatch):
    monkeypatch.setattr("rlhf.rewards.remote.LONGEST_ANSWER", 1000)

    def answer(body, _):
        time.sleep(3 * ("stalls" in texts(body)))
        return TROUBLE[kind] if kind in texts(body) else (200, {"rewards": list(map(int, texts(body)))})

    with server(answer) as running:
        episodes, rewards = scored(entry(running.url) | ({"timeout": 2} if kind == "stalls" else {}), ["5", kind, "3"])
    assert [episode.score for episode in episodes] == [5, None, 3] and rewards == [5, 3, 3]


@pytest.mark.parametrize("kind", ["500", "garbage", "hangs up", tiny.wide("stalls")])
def test_pitfall_8_an_outage_that_begins_within_a_batch_blames_no_completion(kind):
    script = [TROUBLE["500"], (200, {"rewards": [5]})]  # for the batch, and for its first episode

    def answer(*_):
        time.sleep(3 * (kind == "stalls" and not script))
        return script.pop(0) if script else TROUBLE[kind]

    with server(answer) as running:
        reward = entry(running.url, retries=0) | {"timeout": 2 if kind == "stalls" else 60, "concurrency": 1}
        assert scored(reward, ["a", "b"])[1] == [5, None]


@pytest.mark.wide
def test_pitfall_8_completions_that_queue_behind_a_slow_one_are_not_blamed():
    busy = threading.Lock()

    def answer(body, _):
        time.sleep(0.2 * ("slow" not in texts(body)))  # so that it is first in the queue
        with busy:
            time.sleep(2.8 * ("slow" in texts(body)))
        return 200, {"rewards": [len(text) for text in texts(body)]}

    with server(answer) as running:
        episodes, _ = scored(entry(running.url) | {"timeout": 2}, ["slow", "a", "bb"])
    assert [episode.score for episode in episodes] == [None, 1, 2] and not episodes[0].failure.blameless


def test_more_requests_than_httpxs_100_connections_are_sent_at_once():
    everyone = threading.Barrier(105, timeout=30)
    with server(lambda *_: (200, {"rewards": [everyone.wait()]})) as running:
        assert sorted(scored(entry(running.url) | {"concurrency": 105}, ["a"] * 105)[1]) == list(range(105))


def test_no_proxy_gets_the_token(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KEY", SECRET)
    with server(lambda *_: (200, {"rewards": 1})) as proxy, server(lambda *_: (200, {"rewards": 9})) as running:
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        for url in (running.url, running.url.replace("127.0.0.1", "localhost")):
            assert scored(entry(url, token_env="KEY"), ["a"])[1] == [9]
        with pytest.raises(rlhf.UsageError, match="NO_PROXY"):
            Remote(RewardEntry(**entry("http://reward.invalid/", token_env="KEY")))


@pytest.mark.parametrize("status", [407, 408, 429, 503, 521])
def test_pitfall_8_a_busy_server_is_asked_again_and_blames_no_completion(status):
    asked = []
    with server(lambda *_: asked.append(1) or (status, "busy")) as running:
        episodes, _ = scored(entry(running.url, retries=3), ["a", "b"])
    assert len(asked) == 4 and all(episode.failure.blameless for episode in episodes)


def test_a_retry_obeys_retry_after_and_otherwise_backs_off_exponentially(monkeypatch):
    waits = []
    retry_afters = ["7", formatdate(time.time() + 60, usegmt=True), "soon", "", None]

    async def sleep(seconds):
        waits.append(seconds)

    def answer(*_):
        return (200, {"rewards": 4}) if (wait := retry_afters.pop(0)) is None else (429, "", ("Retry-After", wait))

    monkeypatch.setattr("rlhf.rewards.remote.sleep", sleep)
    with server(answer) as running:
        assert scored(entry(running.url, retries=4, backoff=1), ["a"])[1] == [4]
    assert waits[0] == 7 and 30 < waits[1] <= 60 and 4 <= waits[2] <= 6 and 8 <= waits[3] <= 12


def test_pitfall_8_a_run_rides_out_trouble_and_stops_resumably_when_the_server_is_down(
    model_folder, monkeypatch, caplog
):
    monkeypatch.setenv("KEY", SECRET)
    script = [(429, ""), None, (500, f"bad {SECRET}"), None, *[(500, f"bad {SECRET}")] * 4]

    def answer(body, headers):
        assert headers["Authorization"] == f"Bearer {SECRET}" and body["query"][0].startswith(body["prompts"][0])
        return (script.pop(0) if script else None) or (200, {"rewards": tiny.lower_case(texts(body))})

    def settings(url):
        reward = entry(url, token_env="KEY") | {"concurrency": 1}
        return {"model": model_folder, "reward": reward, "output": "run", "iterations": 8, "evaluation.every": 0}

    with server(answer) as running:
        run = iter(tiny.trainer(**settings(running.url)))
        assert [next(run)["reward/invalid"] for _ in range(3)] == [0, 0, 1]
    with pytest.raises(rlhf.TrainingError, match="cannot be reached"):
        list(run)
    with server(answer) as running:
        lines = tiny.train(**settings(running.url)).metrics
    assert [line["reward/invalid"] for line in lines] == [0, 0, 1, 8, 8, 8, 0, 0]
    assert "bad <token>" in caplog.text and SECRET not in caplog.text
    assert not any(SECRET.encode() in data for data in tiny.contents("run").values())


@pytest.mark.parametrize(
    "reward, message",
    [
        (f"http://me:{SECRET}@127.0.0.1:1/", "token_env"),
        (f"http://127.0.0.1:1/?key={SECRET}", "token_env"),
        ("http://127.0.0.1:port/", "must be like"),
        ({"spec": "http://127.0.0.1:1/", "kwargs": {"token": SECRET}}, "It takes 'token_env'"),
        ({"spec": "http://127.0.0.1:1/", "kwargs": {"token_env": SECRET}}, "must name an environment variable"),
    ],
)
def test_a_key_in_the_settings_is_refused_and_not_shown(reward, message):
    with pytest.raises(rlhf.UsageError, match=message) as refusal:
        tiny.trainer(reward=reward, output="run")
    assert SECRET not in str(refusal.value) and not Path("run").exists()


def test_the_judge_reward_scores_from_a_chat_servers_replies(monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    replies = {"good": "It says Score: 1.\n**Score:** 8", "odd": "No idea", "too high": "Score: 11"}

    def answer(body, headers):
        assert (body["model"], headers["Authorization"]) == ("big", f"Bearer {SECRET}")
        material = json.loads(body["messages"][1]["content"])
        if material["answer"] == "refused":
            return 401, {"error": {"message": f"Wrong key {SECRET}"}}
        return 200, {"choices": [{"message": {"content": replies[material["answer"]]}}]}

    with server(answer) as running:
        options = {"model": "big", "base_url": running.url, "api_key_env": "KEY"}
        episodes, rewards = scored({"spec": "reward_models.judge:Judge", "kwargs": options}, [*replies, "refused"])
    assert rewards == [0.8, 0.8, 0.8, None] and [episode.score for episode in episodes] == [0.8, None, None, None]
    assert "Wrong key <key>" in episodes[3].failure.cause


SERVED = """
import time
from pathlib import Path

def bonus_reward(prompts, completions, bonus):
    with open("batches", "a") as file:
        file.write(f"{len(completions)} ")
    while Path("hold").exists():
        time.sleep(0.01)
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    scores = [1 / (len(text) % 4) + extra if extra else None for text, extra in zip(texts, bonus)]
    return [{"score": score, "spans": [(0, 1, 0.7)]} if extra == 2 else score for score, extra in zip(scores, bonus)]
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("served")
    (folder / "served.py").write_text(SERVED)
    rewards = [{"spec": f"{folder}/served.py:bonus_reward", "weight": 0.3}, str(models / "reward")]
    flags = ["--reward", json.dumps(rewards), *"--port 0 --token_env KEY --max_request_mb 0.1 --precision fp32".split()]  # noqa: SIM905
    command = [sys.executable, "-m", "rlhf", "serve-reward", *flags]
    variables = launching.environment(KEY=SECRET)
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), rewards, folder
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
    assert process.returncode == 0


@pytest.mark.parametrize("chat", [False, True])
def test_a_served_reward_trains_the_same_weights(served, monkeypatch, chat):
    url, rewards, _ = served
    monkeypatch.setenv("KEY", SECRET)
    rows = [{"prompt": [{"role": "user", "content": p}] if chat else p, "bonus": len(p) % 3} for p in tiny.PROMPTS]
    common = {"prompts": rows, "eval_prompts": rows[:2], "tokenizer": tiny.tokenizer(tiny.TEMPLATE if chat else None)}
    common["missing_eos_penalty"] = 0  # by default, only a local reward model is known to need one
    here, there = (tiny.train(**common, reward=reward) for reward in (rewards, entry(url, token_env="KEY")))
    assert url.startswith("http://127.0.0.1:") and tiny.outcome(here.output)[2] == tiny.outcome(there.output)[2]
    invalid = [[line.get("reward/invalid") for line in result.metrics] for result in (here, there)]
    assert invalid[0] == invalid[1] and any(invalid[0])


def test_the_server_answers_each_invalid_request_with_its_status(served):
    url = served[0]
    bearer = {"Authorization": f"Bearer {SECRET}"}
    requests = {
        401: {"json": {"query": ["a"]}},
        413: {"json": {"query": ["a" * 200_000]}, "headers": bearer},
        415: {"content": "{}", "headers": bearer},
        400: {"json": {"query": ["a"], "prompts": ["a", "b"]}, "headers": bearer},
        422: {"json": {"query": ["a"]}, "headers": bearer},  # the reward needs a column
    }
    assert {status: httpx.post(url, **request).status_code for status, request in requests.items()} == {
        s: s for s in requests
    }
    with pytest.raises(rlhf.UsageError, match="answered 401"):
        scored(url, ["a"], Prompt("q"))


def test_requests_that_wait_share_a_batch(served):
    url, _, folder = served
    (folder / "batches").write_text("")
    (folder / "hold").touch()

    def ask(bonus):
        body = {"episodes": [{"prompt": "p", "completion": "c", "columns": {"bonus": bonus}}]}
        return httpx.post(url, json=body, headers={"Authorization": f"Bearer {SECRET}"}, timeout=60).json()

    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(ask, range(3, 9))
        time.sleep(2)
        (folder / "hold").unlink()
        assert [answer["extra_logs"]["bonus_reward"] for answer in answers] == [[bonus + 1] for bonus in range(3, 9)]
    assert len((folder / "batches").read_text().split()) < 6
