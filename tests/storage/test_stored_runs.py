"""Every release opens and resumes the runs in tests/stored, which earlier ones wrote. Those files never change."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
import yaml
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from rlhf.storage.migrations import FORMAT_VERSION
from tests import tiny

STORED = tiny.ROOT / "tests" / "stored"


@pytest.fixture
def v1():
    shutil.copytree(STORED / "v1", ".", dirs_exist_ok=True)


def tensors_of_the_stopped_run():
    """Read as docs/checkpoints.md describes the format, without the library."""
    files = sorted(Path("stopped/checkpoints/iteration-00000002-step-000001").glob("tensors-*"))
    first, second = map(load_file, files)
    return {name: torch.cat([first[name], second[name]]) if name in second else first[name] for name in first}


def test_todays_format_has_stored_runs():
    assert (STORED / f"v{FORMAT_VERSION}").is_dir()


def test_v1_is_restored_whole(v1):
    tensors, run = tensors_of_the_stopped_run(), rlhf.Trainer(rlhf.Config(**stored_settings("stopped")))
    state = json.loads(Path("stopped/checkpoints/iteration-00000002-step-000001/state.json").read_text())["state"]
    optimizer = run.learner.optimizer
    assert len(optimizer.weights) == sum(name.startswith("/optimizer/weights/") for name in tensors)
    for name, weight in optimizer.weights.items():
        assert torch.equal(weight, tensors[f"/optimizer/weights/{name}"])
        for key in ("exp_avg", "exp_avg_sq", "step"):
            assert torch.equal(optimizer.adam.state[weight][key], tensors[f"/optimizer/adam/{name}/{key}"])
    assert run.learner.kl_controller.coef == state["kl"]["coef"] != run.config.kl.coef
    assert torch.equal(run.learner.progress.batch.advantages, tensors["/learner/update/batch/advantages"])
    assert (run.iteration, len(run.learner.progress.steps)) == (2, 1)


def stored_settings(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.mark.parametrize("run", ["stopped", "finished"])
def test_v1_resumes(v1, run):
    before = {name: Path(run, name).read_text() for name in ("metrics.jsonl", "samples.jsonl")}
    main(["train", f"{run}/config.yaml", "--iterations", "4", "--resume", "must"])
    assert all(Path(run, name).read_text().startswith(text) for name, text in before.items())
    lines = tiny.read_lines(Path(run, "metrics.jsonl"))
    assert [(line["iteration"], line.get("update/steps")) for line in lines] == [(0, None)] + [
        (iteration, 2) for iteration in range(1, 5)
    ]
    assert lines[3]["policy/ratio_error"] < 1e-4 and lines[3]["kl/mean"] > 0.01


def test_v1_exports(v1):
    main(["export", "stopped", "--output", "whole"])
    tensors = tensors_of_the_stopped_run()
    for name, weight in tf.AutoModelForCausalLM.from_pretrained("whole").named_parameters():
        assert torch.equal(weight, tensors[f"/optimizer/weights/actor.model.{name}"])
    main(["export", "finished", "--output", "merged", "--merge"])
    models = (
        tf.AutoModelForCausalLM.from_pretrained("merged"),
        peft.AutoPeftModelForCausalLM.from_pretrained("finished/model"),
    )
    assert torch.allclose(*(model(input_ids=torch.arange(20)[None]).logits for model in models), atol=1e-4)
