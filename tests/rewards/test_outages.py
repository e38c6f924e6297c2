"""Which errors of a user's own client are the service's, and which a completion may have caused."""

import errno
import socket
import urllib.error
import urllib.request

import httpx
import pytest
import requests

from rlhf.rewards.timeouts import guarded

REQUEST = httpx.Request("POST", "http://judge.invalid")


def raising(error, cause=None):
    def call():
        raise error from cause

    return call


def answered(status):
    response = requests.Response()
    response.status_code = status
    return [
        httpx.Response(status, request=REQUEST).raise_for_status,
        response.raise_for_status,
        raising(urllib.error.HTTPError("http://judge.invalid", status, "", {}, None)),
        raising(type("ClientResponseError", (Exception,), {"status": status})()),
        raising(type("APIStatusError", (Exception,), {"status_code": status})()),
    ]


@pytest.mark.parametrize("status", [408, 429, 502, 503, 504, 522, 400, 413, 500])
def test_pitfall_8_only_a_busy_status_is_an_outage(status):
    assert {guarded(call).blameless for call in answered(status)} == {status not in (400, 413, 500)}


class APIConnectionError(Exception):
    """Has the name of the OpenAI client's exception."""


OUTAGES = [
    raising(httpx.ConnectTimeout("")),
    raising(requests.ConnectTimeout()),
    raising(requests.ConnectionError("down")),
    raising(APIConnectionError(), httpx.ConnectError("")),
    raising(urllib.error.URLError(TimeoutError())),
    raising(urllib.error.URLError(socket.gaierror())),
    raising(OSError(errno.EHOSTUNREACH, "No route to host")),
    raising(ExceptionGroup("", [ConnectionRefusedError(), ExceptionGroup("", [httpx.ConnectError("")])])),
]
TO_BLAME = [
    raising(httpx.ReadTimeout("")),
    raising(TimeoutError()),
    raising(requests.ConnectionError(ConnectionResetError())),
    raising(APIConnectionError(), httpx.ReadError("")),
    raising(ExceptionGroup("", [ConnectionRefusedError(), ValueError()])),
    raising(SystemExit(503)),
    raising(ValueError("ConnectionError")),
]


@pytest.mark.parametrize("call", OUTAGES + TO_BLAME)
def test_pitfall_8_a_completion_that_never_reached_the_server_is_not_blamed(call):
    assert guarded(call).blameless == (call in OUTAGES)


def test_pitfall_8_a_closed_port_is_an_outage_for_real_clients(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it is ours, and does not listen
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for get in (httpx.get, requests.get, urllib.request.urlopen):
            assert guarded(lambda get=get: get(url, timeout=5)).blameless
