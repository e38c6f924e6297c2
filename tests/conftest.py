"""Fixtures for every test: a scratch folder, one thread, and tiny saved models."""

import signal
import time
from contextlib import suppress
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from rlhf.reports import html
from tests import on_processes, tiny
from tests.session.hub import TOKEN, Hub

# A shell starts a background job with SIGINT ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

with suppress(ImportError):  # the device tests must run on a machine that has only pytest
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
    settings.load_profile("quick")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.parent / f"{tmp_path.name}-state"))
    # Tiny models gain nothing from a second thread, and lose much when its core is busy.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def without_plotly(monkeypatch):
    """Plotly would add 5 MB to the report of each of a thousand runs."""
    monkeypatch.setattr(html, "_scripts", list)


@pytest.fixture
def hub(monkeypatch):
    """The real client talks to a stand-in for the hub."""
    server = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    # The client waits between its own tries.
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    yield server
    server.kill()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), tiny.model("gpt2"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder with the models that the cases of on_processes.py use."""
    return on_processes.save_models(tmp_path_factory.mktemp("models"))
