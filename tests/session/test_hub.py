"""Uploads, with the real client and a stand-in for the hub."""

from pathlib import Path

import pytest

import rlhf
from tests import labelled, tiny
from tests.session.hub import TOKEN


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_only_the_model_is_sent_privately_and_it_replaces_an_earlier_adapter(hub, model_folder):
    tiny.train(model=model_folder, lora={"rank": 2}, push_to_hub=True, output="runs/helper", iterations=1)
    sent = hub.repositories["me/helper"]["files"]
    assert hub.repositories["me/helper"]["private"] and sent.keys() == files_in("runs/helper/model").keys()
    assert not any(model_folder.encode() in content for content in sent.values())
    sent |= {"v1/model.safetensors": b"kept", "pytorch_model.bin": b"stale"}
    rlhf.export("runs/helper", output="merged", merge=True, push_to_hub="me/helper")
    assert hub.repositories["me/helper"]["files"] == files_in("merged") | {"v1/model.safetensors": b"kept"}
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())


@pytest.mark.parametrize("command", ["sft", tiny.wide("dpo"), tiny.wide("kto"), tiny.wide("train-reward")])
def test_each_supervised_trainer_uploads(hub, model_folder, command):
    result = labelled.train(command, model_folder, push_to_hub="tuned", hub_private_repo=False)
    assert hub.repositories == {"me/tuned": {"private": False, "files": files_in(result.output / "model")}}


@pytest.mark.parametrize(
    "name, token, message",
    [
        ("me/new", "hf_wrong", "401"),
        ("others/new", TOKEN, "403"),
        ("others/old", TOKEN, "403"),
        ("me/open", TOKEN, "is public"),
        ("not a/valid/name", TOKEN, "Cannot write"),
    ],
)
def test_a_refusal_comes_before_the_model_loads(hub, model_folder, monkeypatch, name, token, message):
    hub.repositories = {each: {"private": False, "files": {}} for each in ("others/old", "me/open")}
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr("rlhf.models.loading.ModelSource.load", lambda *_: pytest.fail("The model was loaded."))
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.train(model=model_folder, push_to_hub=name, output="run")
    assert not Path("run").exists()


def test_an_outage_loses_nothing_and_the_same_command_uploads_later(hub, model_folder):
    settings = {"model": model_folder, "push_to_hub": "me/helper", "output": "run"}
    run = tiny.trainer(**settings)
    hub.is_down = True
    with pytest.raises(rlhf.TrainingError, match="Nothing is lost"):
        run.run()
    saved = files_in("run/model")
    assert "model.safetensors" in saved and Path("run/report.html").exists()
    hub.is_down = False
    tiny.train(**settings)
    assert hub.repositories["me/helper"]["files"] == saved
