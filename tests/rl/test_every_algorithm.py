"""Tests that every algorithm, a custom one included, can be split between processes, resumed, and converges."""

import json
import math
import signal
import subprocess
import sys
from collections import defaultdict
from functools import cache
from statistics import fmean, stdev

import pytest
import torch
from safetensors.torch import load_file

from tests import dialogues, every_algorithm, launching, tiny, toy
from tests.every_algorithm import ALGORITHMS
from tests.runtime.test_processes import assert_same_log

each_algorithm = pytest.mark.parametrize("name", ALGORITHMS)
with_distillation = pytest.mark.parametrize("name", every_algorithm.NAMES)


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    @cache
    def results(config):
        folder = tmp_path_factory.mktemp("algorithms")
        if config is None:
            every_algorithm.train_each(folder)
        else:
            launching.run(config, "-m", "tests.every_algorithm", "train", folder, processes=2)
        return folder

    return results


@with_distillation
@pytest.mark.parametrize("config", ["multi_cpu", tiny.wide("fsdp2")])
def test_pitfall_12_groups_that_are_split_between_processes_train_as_in_one(on, config, name):
    folders = on(config), on(None)
    error = tiny.relative_error(*(load_file(folder / f"{name}.safetensors") for folder in folders))
    print(f"The gradients' relative error is {error:.1e}")
    assert error < 1e-4 and any(
        line.get("reward/invalid") for line in tiny.read_lines(on(None) / name / "metrics.jsonl")
    )
    assert_same_log(*(folder / name for folder in folders))


@pytest.fixture(scope="module")
def killed(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("killed")
    command = [sys.executable, "-m", "tests.every_algorithm", "kill", folder, model_folder]
    subprocess.run(command, env=launching.environment(), check=True, timeout=400)
    return folder


@with_distillation
def test_pitfall_15_a_killed_and_resumed_run_equals_an_unbroken_one(killed, name):
    assert any(checkpoint for checkpoint, _ in json.loads((killed / name / "kills.json").read_text()))
    assert tiny.outcome(killed / name / "killed") == tiny.outcome(killed / name / "unbroken")


@with_distillation
def test_a_run_that_is_interrupted_within_an_update_resumes_to_the_unbroken_result(name, model_folder):
    settings = every_algorithm.settings(name) | {"model": model_folder, "update_epochs": 2}
    run = tiny.trainer(**settings, output="broken")
    step = run.learner.optimizer.step

    def interrupted_step(learning_rate):
        if run.iteration:
            signal.raise_signal(signal.SIGTERM)
        return step(learning_rate)

    run.learner.optimizer.step = interrupted_step
    with pytest.raises(SystemExit):
        run.run()
    resumed = tiny.trainer(**settings, output="broken")
    assert len(resumed.learner.progress.steps) == 1
    assert tiny.outcome(resumed.run().output) == tiny.outcome(tiny.train(**settings).output)


def expected_advantage(name, reward, group):
    """From the papers' equations. PPO's critic starts at a constant, which its group baseline takes out again."""
    if name == "own":
        return reward - 0.5
    if len(group) == 1:
        return None if name == "ppo" else 0
    if name == "grpo":
        return (reward - fmean(group)) / (stdev(group) + 1e-4)
    return reward - (sum(group) - reward) / (len(group) - 1)


@each_algorithm
def test_pitfall_8_invalid_episodes_are_left_out_of_their_groups_advantages(name):
    scores = [3, math.nan, 1, None, None, 2, 5, None, 4, None, None, None, math.inf, math.nan, 1]
    keep = dialogues.Keep()
    sizes = {"batch_size": 15, "group_size": 3, "whiten_advantages": False, "lam": 1}
    run = tiny.trainer(
        **ALGORITHMS[name], **sizes, reward=lambda completions: scores, callbacks=keep, evaluation={"every": 0}
    )
    batch, metrics = tiny.next_batch(run)
    groups = defaultdict(list)
    trained = [(0, 3), (0, 1), (0, 1), (1, 2), (2, 5), (2, 4), (4, 1), (4, 1), (4, 1)]
    assert list(zip(batch.groups.tolist(), batch.episode_rewards.tolist(), strict=True)) == trained
    for group, reward in trained:
        groups[group].append(reward)
    for (group, reward), actual in zip(trained, batch.advantages[:, 0].tolist(), strict=True):
        expected = expected_advantage(name, reward, groups[group])
        assert expected is None or actual == pytest.approx(expected, abs=1e-5)
    assert metrics["policy/grad_norm"] > 0


@pytest.mark.parametrize(
    "name, settings",
    [
        ("ppo", {}),
        tiny.wide("grpo", {"scale_rewards": "none", "kl.placement": "reward"}),
        tiny.wide("rloo", {}),
        tiny.wide("own", {}),
    ],
)
def test_each_algorithm_reaches_the_kl_regularised_optimum(name, settings):
    before = toy.total_variation(toy.probabilities(toy.toy()[0]), toy.optimum())
    after = toy.total_variation(toy.trained(**ALGORITHMS[name], **settings), toy.optimum())
    print(f"total variation {before:.3f} → {after:.4f}")
    assert before > 0.2 and after < 0.03


def grpos_fixed_point():
    """Where its expected gradient vanishes, on a table of logits. The groups are taken to be large."""
    prefixes = sorted({ids[:length] for ids in toy.COMPLETIONS for length in range(len(ids))})
    start = toy.probabilities(toy.toy()[0])
    rewards = torch.tensor([toy.score(ids) for ids in toy.COMPLETIONS])
    takes = torch.tensor(
        [[[float(ids[: len(p) + 1] == (*p, t)) for t in range(3)] for p in prefixes] for ids in toy.COMPLETIONS]
    )
    reference = torch.einsum("c,cpt->pt", start, takes).log().log_softmax(-1)
    logits = reference.clone().requires_grad_()
    optimiser = torch.optim.Adam([logits], 0.02)
    for _ in range(1500):
        table = logits.log_softmax(-1)
        probabilities = torch.einsum("cpt,pt->c", takes, table).exp()
        now = probabilities.detach()
        spread = (now @ (rewards - now @ rewards).square()).sqrt()
        # Each state's own KL, as often as the state is reached. That an action leads to later KL is not counted.
        kl = torch.einsum("c,cpt->p", now, takes) @ (table.exp() * (table - reference)).sum(-1)
        optimiser.zero_grad()
        (toy.BETA * kl - probabilities @ rewards / spread).backward()
        optimiser.step()
    return now


@pytest.mark.wide
def test_with_its_defaults_grpo_has_another_fixed_point():
    actual = toy.trained(algorithm="grpo", group_size=64, learning_rate=3e-3)
    expected = grpos_fixed_point()
    distances = toy.total_variation(actual, expected), toy.total_variation(expected, toy.optimum())
    print("total variation {:.3f} from its own fixed point, which is {:.3f} from the optimum".format(*distances))
    assert distances[0] < 0.05 and distances[1] > 0.15
