"""Checkpoints: kills, damage, a full disk, which are kept, and whose they are."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

import rlhf
from rlhf.session import checkpoint_format
from rlhf.session.model_folder import write_model
from rlhf.storage.positions import Position, list_checkpoints
from rlhf.utils import specs
from rlhf.utils.code_identity import CodeFingerprint
from tests import launching, tiny

EVERY_ITERATION = {"iterations": 4, "kl": {"target": 0.1}, "checkpoint": {"every": 1}, "evaluation": {"every": 0}}


def saved(run="run"):
    return [Position.of(path).iteration for path in list_checkpoints(Path(run, "checkpoints"))]


def stop_after(iteration, **settings):
    next(line for line in tiny.trainer(output="run", **EVERY_ITERATION | settings) if line["iteration"] == iteration)
    return list_checkpoints(Path("run/checkpoints"))[-1]


@pytest.mark.wide
def test_pitfall_15_killed_twenty_times_a_run_equals_an_unbroken_one(model_folder):
    command = [sys.executable, "-m", "tests.killing", model_folder]
    printed = subprocess.check_output(command, env=launching.environment(CUDA_VISIBLE_DEVICES=""))
    resumed_from, in_a_save = zip(*json.loads(printed), strict=True)
    print(f"{sum(in_a_save)} of {len(in_a_save)} kills left a checkpoint half made or half deleted")
    assert len(in_a_save) == 20 and sum(in_a_save) >= 10 and len(set(resumed_from)) >= 6
    assert tiny.outcome("killed") == tiny.outcome("unbroken")
    assert sorted(os.listdir("killed/checkpoints")) == sorted(os.listdir("unbroken/checkpoints"))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: os.truncate(file, 0),
    "altered": flip_a_bit,
    "deleted": Path.unlink,
    "other JSON": lambda file: file.write_text("[1]"),
}


@pytest.mark.parametrize("file", ["tensors-0.safetensors", "state.json", tiny.wide("checksums.json")])
@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(file, how, caplog):
    last = stop_after(3)
    DAMAGE[how](last / file)
    left = {path.name: data for path, data in tiny.contents(last).items()}
    run = tiny.trainer(output="run", **EVERY_ITERATION)
    assert run.iteration == 2 and f"{last.name} is damaged" in caplog.text
    assert tiny.outcome(run.run().output) == tiny.outcome(tiny.train(**EVERY_ITERATION).output)
    assert {path.name: data for path, data in tiny.contents(last.with_name(f"damaged-{last.name}")).items()} == left


@pytest.mark.parametrize("key", ["settings", "fingerprints", "reward_fingerprints"])
def test_a_damaged_key_that_is_read_before_verification_falls_back_on_the_checkpoint_before(key):
    state = stop_after(3) / "state.json"
    state.write_text(state.read_text().replace(f'"{key}"', '"damaged"'))
    assert tiny.trainer(output="run", **EVERY_ITERATION).iteration == 2


def test_a_finished_run_whose_last_checkpoint_is_damaged_can_be_extended():
    settings = EVERY_ITERATION | {"lr_scheduler_type": "constant"}
    tiny.train(output="run", **settings)
    flip_a_bit(list_checkpoints(Path("run/checkpoints"))[-1] / "tensors-0.safetensors")
    extended, unbroken = (tiny.train(output=output, **settings | {"iterations": 5}) for output in ("run", "other"))
    assert tiny.outcome(extended.output) == tiny.outcome(unbroken.output)


def test_with_no_intact_checkpoint_the_folder_is_left_untouched():
    flip_a_bit(stop_after(1) / "tensors-0.safetensors")
    before = tiny.contents("run")
    with pytest.raises(rlhf.UsageError, match=r"iteration-00000001 is damaged .* none before it"):
        tiny.train(output="run", **EVERY_ITERATION)
    assert tiny.contents("run") == before


def test_a_newer_format_is_refused_and_not_taken_for_damage():
    state = stop_after(2) / "state.json"
    state.write_text(
        json.dumps(json.loads(state.read_text()) | {"format_version": checkpoint_format.FORMAT_VERSION + 1})
    )
    with pytest.raises(rlhf.UsageError, match="Upgrade rlhf"):
        tiny.trainer(output="run", **EVERY_ITERATION)


@contextmanager
def no_file_beyond(size):
    """The kernel then fails a write part of the way through, as it does on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("written", ["checkpoints", "samples.jsonl"])
def test_a_full_disk_stops_the_run_with_the_last_checkpoint_intact(written):
    run = iter(tiny.trainer(output="run", **EVERY_ITERATION))
    next(run), next(run)
    before = tiny.contents("run/checkpoints")
    room = 50_000 if written == "checkpoints" else Path("run/samples.jsonl").stat().st_size + 10
    with pytest.raises(rlhf.TrainingError, match=f"{written}.*the disk is full"), no_file_beyond(room):
        list(run)
    assert tiny.contents("run/checkpoints") == before
    resumed, unbroken = (tiny.train(output=output, **EVERY_ITERATION) for output in ("run", "other"))
    assert tiny.outcome(resumed.output) == tiny.outcome(unbroken.output)


def test_a_full_disk_at_the_very_end_costs_no_training(monkeypatch):
    run = tiny.trainer(output="run", **EVERY_ITERATION)
    with monkeypatch.context() as patch, pytest.raises(rlhf.TrainingError, match="the disk is full"):
        patch.setattr("rlhf.session.session.write_model", no_file_beyond(50_000)(write_model))
        run.run()
    assert not Path("run/model").exists()
    resumed = tiny.trainer(output="run", **EVERY_ITERATION)
    assert resumed.iteration == 4
    assert tiny.outcome(resumed.run().output) == tiny.outcome(tiny.train(**EVERY_ITERATION).output)


def scripted(held_out_rewards):
    """A reward that gives the held-out prompts these scores, one evaluation after another."""
    remaining = list(held_out_rewards)
    return lambda completions, prompts: [remaining.pop(0)] * 3 if "held" in prompts else tiny.lower_case(completions)


@pytest.mark.parametrize(
    "rewards, every, kept",
    [
        ([9, 1, 5, 2, 5, 3, 4], 1, [2, 5, 6]),  # the untrained model has no checkpoint, and of equals the first counts
        ([0, 1, 2, 7, 3, 4, 5], 2, [3, 4, 6]),  # the best is saved even when no checkpoint is due
        ([0, 1, 2, 3, 4, 5, 6], 1, [5, 6]),
    ],
)
def test_the_newest_and_the_best_checkpoints_are_kept_across_a_resume(rewards, every, kept):
    settings = EVERY_ITERATION | {"iterations": 6, "evaluation": {"every": 1}, "checkpoint": {"every": every}}
    reward = scripted(rewards)
    stop_after(4, reward=reward, **settings)
    tiny.train(output="run", reward=reward, **settings)
    assert saved() == kept


REWARD = """
BONUS = {bonus}
UNUSED = {unused}

def score(completions):
    {comment}
    return [len(text) + BONUS for text in completions]
"""


def train_with(bonus=1, unused=1, comment="", **settings):
    Path("reward.py").write_text(REWARD.format(bonus=bonus, unused=unused, comment=comment))
    return tiny.train(output="run", reward="reward.py:score", **settings)


def test_a_rewards_file_may_change_only_where_the_reward_does_not():
    train_with()
    train_with(unused=22, comment="# a remark", iterations=3)
    with pytest.raises(rlhf.UsageError, match=r"reward\[0\] has changed.*allow_reward_edit"):
        train_with(bonus=20, iterations=4)
    train_with(bonus=20, iterations=4, allow_reward_edit=True)
    assert len(train_with(bonus=20, iterations=5).metrics) == 6


@pytest.mark.parametrize(
    "definition",
    [
        "W = set()\nW.add('{}')",
        "W = dict()\nW['{}'] = 1",
        "if True:\n    W = '{}'",
        "try:\n    W = '{}'\nfinally:\n    pass",
        "for W in ['{}']:\n    pass",
        "from string import {} as W",
    ],
)
def test_an_edit_is_noticed_however_the_file_binds_the_name(definition):
    def digest(value, script=""):
        rest = f"score = lambda text: text in W\nif __name__ == '__main__':\n    W = {script!r}"
        Path("reward.py").write_text(f"{definition.format(value)}\n{rest}")
        return CodeFingerprint(specs.load("reward.py:score", "reward")).digest

    assert digest("digits") == digest("digits", script="other") != digest("printable")


def test_lambdas_differ_by_their_tuples_and_sets():
    lambdas = [
        lambda t: t in ("a", "b"),
        lambda t: t in ("c", "d"),
        lambda t: t in {"a", "e"},
        lambda t: t in {"c", "e"},
    ]
    assert len({CodeFingerprint(function).digest for function in lambdas}) == 4


@pytest.mark.parametrize(
    "settings, folder, change, message",
    [
        ({"load_in_4bit": True, "lora.rank": 2}, "base", {"blocks": 2}, "other weights"),
        ({"critic.model": "critic", "top_layers": 1}, "critic", {"blocks": 2}, "weights for the critic"),
        ({}, "base", {"reverse": True}, "other tokens"),
        ({}, "base", {"template": "!" + tiny.TEMPLATE}, "chat template"),
    ],
)
def test_a_change_inside_a_models_folder_is_noticed(settings, folder, change, message):
    def save(folder, blocks=1, template=tiny.TEMPLATE, reverse=False):
        network = tiny.model("llama")
        network.model.layers[0].mlp.up_proj.weight.data *= blocks
        tiny.save(folder, network, tiny.tokenizer(template, reverse=reverse))

    save("base"), save("critic")
    stop_after(1, model="base", **settings)
    assert tiny.trainer(output="run", model="base", **EVERY_ITERATION | settings).iteration == 1
    save(folder, **change)
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.trainer(output="run", model="base", **EVERY_ITERATION | settings)


def test_a_run_resumed_in_fp16_scales_its_loss():
    stop_after(1)
    assert tiny.trainer(output="run", precision="fp16", **EVERY_ITERATION).learner.optimizer.loss_scale == 1024


def test_a_reward_model_is_known_by_its_weights():
    folder = tiny.save("reward", tiny.classifier("llama"))
    tiny.train(output="run", reward=folder)
    assert tiny.trainer(output="run", reward=str(shutil.copytree(folder, "moved/reward"))).iteration == 2
    tiny.save("reward", tiny.classifier("llama", initializer_range=0.1))
    with pytest.raises(rlhf.UsageError, match=r"reward\[0\] has changed"):
        tiny.trainer(output="run", reward=folder, iterations=3)


def test_a_run_resumes_after_its_folder_model_data_and_reward_have_moved(model_folder):
    tiny.write_prompts("rows.jsonl")
    Path("reward.py").write_text(REWARD.format(bonus=1, unused=1, comment=""))
    stop_after(2, model=model_folder, prompts="rows.jsonl", reward="reward.py:score")
    moved = {"model": shutil.copytree(model_folder, "base"), "prompts": shutil.move("rows.jsonl", "moved.jsonl")}
    moved["reward"] = f"{shutil.move('reward.py', 'base')}:score"
    resumed = tiny.train(output=shutil.move("run", "elsewhere"), resume="must", **EVERY_ITERATION | moved)
    assert tiny.outcome(resumed.output) == tiny.outcome(tiny.train(**EVERY_ITERATION | moved).output)


def test_a_setting_that_a_stored_run_did_not_know_counts_as_its_default():
    stop_after(2)
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    del stored["entropy_coef"], stored["critic"]["warmup"]
    Path("run/config.yaml").write_text(yaml.safe_dump(stored))
    assert tiny.trainer(output="run", **EVERY_ITERATION).iteration == 2
    with pytest.raises(rlhf.UsageError, match=r"entropy_coef was 0.0 and is now 0.5"):
        tiny.trainer(output="run", entropy_coef=0.5, **EVERY_ITERATION)
