"""Every release opens and resumes the runs in tests/stored, which earlier ones wrote. Those files never change."""

import json
import re
import shutil
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
import yaml
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from rlhf.config.supervised import SftConfig
from rlhf.storage.migrations import FORMAT_VERSION
from rlhf.supervised.trainer import SupervisedTrainer
from tests import tiny
from tests.old_formats import rewrite_state

STORED = tiny.ROOT / "tests" / "stored"


@pytest.fixture
def v1():
    shutil.copytree(STORED / "v1", ".", dirs_exist_ok=True)


def tensors_of_the_stopped_run():
    """Read as docs/checkpoints.md describes the format, without the library."""
    files = sorted(Path("stopped/checkpoints/iteration-00000002-step-000001").glob("tensors-*"))
    first, second = map(load_file, files)
    return {name: torch.cat([first[name], second[name]]) if name in second else first[name] for name in first}


def test_the_current_format_has_stored_runs():
    assert (STORED / f"v{FORMAT_VERSION}").is_dir()


def test_a_v1_checkpoint_restores_weights_optimizer_and_batch(v1):
    tensors = tensors_of_the_stopped_run()
    run = rlhf.Trainer(rlhf.Config(**stored_settings("stopped")))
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
def test_a_v1_run_resumes_and_keeps_its_logs(v1, run):
    before = {name: Path(run, name).read_text() for name in ("metrics.jsonl", "samples.jsonl")}
    main(["train", f"{run}/config.yaml", "--iterations", "4", "--resume", "must"])
    assert all(Path(run, name).read_text().startswith(text) for name, text in before.items())
    lines = tiny.read_lines(Path(run, "metrics.jsonl"))
    assert [(line["iteration"], line.get("update/steps")) for line in lines] == [(0, None)] + [
        (iteration, 2) for iteration in range(1, 5)
    ]
    assert lines[3]["policy/ratio_error"] < 1e-4 and lines[3]["kl/mean"] > 0.01


def test_a_v1_run_exports_its_trained_weights(v1):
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


IS_OTHER_PYTHON = sys.version_info[:2] != (3, 11)  # a reward's fingerprint is of its bytecode
RUNS = [("v1", "grpo", "train"), ("v1", "sft", "sft"), ("v1", "reward", "train-reward")]
RUNS += [("v2", "stopped", "train"), ("v2", "finished", "train"), ("v2", "sft", "sft")]


@pytest.mark.parametrize("version, run, command", RUNS)
def test_a_stored_run_resumes_and_exports_and_its_checkpoints_are_not_changed(version, run, command):
    shutil.copytree(STORED / version, ".", dirs_exist_ok=True)
    before = tiny.contents(f"{run}/checkpoints")
    logged = Path(run, "metrics.jsonl").read_text()
    main(["export", run, "--output", "exported"])
    longer = (
        ["--iterations", "4", f"--allow_reward_edit={IS_OTHER_PYTHON}"] if command == "train" else ["--epochs", "4"]
    )
    main([command, f"{run}/config.yaml", *longer, "--resume", "must", "--checkpoint.keep", "9"])
    assert Path(run, "metrics.jsonl").read_text().startswith(logged)
    assert [line["iteration"] for line in tiny.read_lines(Path(run, "metrics.jsonl"))] == list(range(5))
    assert before.items() <= tiny.contents(f"{run}/checkpoints").items()


def key_paths(state, above=()):
    """Of every entry that is the library's own. A name of a metric or a log is data."""
    for key, value in state.items():
        yield (*above, key)
        is_ours = key not in ("metrics", "log_marks") and isinstance(value, dict)
        if is_ours and not value.keys() & {"$tensor", "$pieces"}:
            inner = dict(list(value.items())[:1]) if key in ("weights", "adam") else value
            yield from key_paths(inner, (*above, key))


def remove_key(checkpoint, original, path):
    document = json.loads(original)
    *above, key = path
    del reduce(getitem, above, document["state"])[key]
    rewrite_state(checkpoint, document)


@pytest.mark.parametrize("run", ["stopped", "sft"])
def test_a_checkpoint_that_lacks_any_key_is_refused_by_that_name(run):
    shutil.copytree(STORED / f"v{FORMAT_VERSION}", ".", dirs_exist_ok=True)
    checkpoint = max(Path(run, "checkpoints").iterdir())
    original = (checkpoint / "state.json").read_text()
    paths = list(key_paths(json.loads(original)["state"]))
    assert len(paths) > 40
    for path in paths:
        remove_key(checkpoint, original, path)
        with pytest.raises(rlhf.UsageError, match=re.escape(f"lacks the key '{path[-1]}'")):
            if run == "sft":
                SupervisedTrainer(SftConfig(**stored_settings(run)))
            else:
                rlhf.Trainer(rlhf.Config(**stored_settings(run) | {"allow_reward_edit": IS_OTHER_PYTHON}))


@pytest.mark.parametrize(
    "path", ["kl", "hooks", "stopping", "evaluation", "health", "health.flat_streak", "hooks.algorithm", "learner"]
)
def test_a_migration_does_not_make_up_a_key_that_the_release_always_wrote(v1, path):
    checkpoint = max(Path("grpo/checkpoints").iterdir())
    remove_key(checkpoint, (checkpoint / "state.json").read_text(), path.split("."))
    with pytest.raises(rlhf.UsageError, match=f"lacks the key '{path.split('.')[-1]}'"):
        rlhf.Trainer(rlhf.Config(**stored_settings("grpo")))
