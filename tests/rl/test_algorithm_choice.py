"""Tests of the settings around an algorithm: its defaults, resampling, no reference, and custom algorithms."""

from pathlib import Path

import pytest
import torch
import yaml

import rlhf
from rlhf.cli import main
from tests import dialogues, tiny


@pytest.mark.parametrize(
    "name, expected",
    [
        ("ppo", [1, "reward", True, "token_mean", "token"]),
        ("grpo", [8, "loss", False, "token_mean", "token"]),
        ("rloo", [4, "reward", False, "sequence_sum", "product"]),
    ],
)
def test_config_yaml_holds_what_the_algorithm_decided(name, expected):
    result = tiny.train(algorithm=name)
    stored = yaml.safe_load((result.output / "config.yaml").read_text())
    decided = [stored["group_size"], stored["kl"]["placement"], stored["whiten_advantages"]]
    assert [*decided, stored["loss_aggregation"], stored["importance_sampling_level"]] == expected
    assert any(key.startswith("critic/") for key in result.metrics[-1]) == (name == "ppo")


def test_settings_of_another_algorithm_get_a_warning_and_build_no_critic(caplog):
    of_ppo = tiny.trainer(group_size=4, critic={"model": "separate", "warmup": 1}).config
    run = rlhf.Trainer(rlhf.Config(**dict(of_ppo) | {"algorithm": "grpo"}))
    assert "no effect: critic.model" in caplog.text and "are set as for PPO" in caplog.text
    assert all(name.startswith("actor.") for name in run.learner.optimizer.weights)
    assert next(iter(run))["policy/grad_norm"] > 0


@pytest.mark.parametrize("tuning", [{}, {"top_layers": 1}, {"lora": {"rank": 2}}])
def test_without_a_kl_penalty_no_reference_is_run_or_kept_and_evaluation_still_has_the_kl(tuning):
    settings = {"algorithm": "grpo", "kl": {"coef": 0}, "learning_rate": 1e-2, **tuning}
    run = tiny.trainer(**settings)
    passes = []
    reference = run.evaluation.runner.spec.reference
    active = reference.active
    reference.active = lambda: (passes.append(run.learner.progress is not None or run.iteration == 0), active())[1]
    lines = iter(run)
    first = next(lines)
    assert first["kl/mean"] is None and first["policy/entropy"] > 1
    passes.clear()
    run.rollouts.next(2)
    assert not passes and not sum(weight.values.untyped_storage().nbytes() for weight in reference.weights)
    with_reference = tiny.train(**settings, stop_when={"kl": 1e9}).metrics[-1]
    assert next(lines)["eval/kl/mean"] == with_reference["eval/kl/mean"] > 0.01 and with_reference["kl/mean"] > 0
    assert not tiny.trainer(**settings, evaluation={"every": 0}).evaluation.runner.spec.reference


def test_with_nothing_to_learn_the_kl_term_does_not_move_the_weights():
    network = tiny.model()
    before = tiny.weights(network)
    tiny.train(model=network, algorithm="grpo", minibatches=2, reward=lambda completions: [0.1] * len(completions))
    assert not tiny.changed(before, network)


def varies_on_long_prompts(prompts, completion_ids):
    return [sum(ids) if len(prompt) > 9 else len(prompt) for prompt, ids in zip(prompts, completion_ids, strict=True)]


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_resampling_fills_the_batch_with_groups_that_differ(algorithm):
    keep = dialogues.Keep()
    sizes = {"batch_size": 12, "group_size": 3, "resample_rounds": 30}
    run = tiny.trainer(algorithm=algorithm, **sizes, reward=varies_on_long_prompts, callbacks=keep)
    batch, metrics = tiny.next_batch(run)
    assert batch.episode_rewards.tolist() == [e.score for e in keep.episodes if len(e.prompt) > 9] and len(batch) == 12
    assert metrics["episodes"] == len({episode.id for episode in keep.episodes}) > 12
    assert metrics["reward/flat_groups"] == pytest.approx(1 - 12 / metrics["episodes"])
    assert metrics["reward/mean"] == pytest.approx(sum(e.score for e in keep.episodes) / len(keep.episodes))


def test_a_run_warns_when_resampling_finds_no_group_that_differs(caplog):
    lengths = lambda prompts: list(map(len, prompts))  # noqa: E731
    lines = tiny.train(algorithm="rloo", resample_rounds=2, reward=lengths, iterations=3).metrics
    assert (lines[-1]["episodes"], lines[-1]["reward/flat_groups"]) == (24, 1)
    assert "equal within every group" in caplog.text


def test_a_run_in_which_every_episode_is_masked_fails():
    with pytest.raises(rlhf.TrainingError, match="masked as truncated"):
        tiny.train(algorithm="grpo", mask_truncated_completions=True, stop=[], max_new_tokens=1)


CUSTOM_SOURCE = """
import rlhf

class Scaled(rlhf.GRPO):
    def __init__(self, factor):
        self.factor = factor

    def advantages(self, batch):
        return self.factor * super().advantages(batch)
"""


def test_a_custom_algorithm_with_kwargs_is_stored_and_repeats_from_config_yaml(model_folder):
    Path("own.py").write_text(CUSTOM_SOURCE)
    entry = {"spec": "own.py:Scaled", "kwargs": {"factor": 3}}
    plain, scaled = (tiny.gradients(tiny.trainer(model=model_folder, algorithm=choice)) for choice in ("grpo", entry))
    assert tiny.relative_error(scaled, {name: 3 * gradient for name, gradient in plain.items()}) < 1e-5
    first = tiny.train(model=model_folder, algorithm=entry).output
    main(["train", str(first / "config.yaml"), "--output", "again"])
    assert tiny.outcome("again") == tiny.outcome(first)
    with pytest.raises(rlhf.UsageError, match="algorithm was"):
        tiny.train(model=model_folder, algorithm=entry | {"kwargs": {"factor": 2}}, output=first)


def test_a_custom_algorithm_may_have_a_critic():
    class ActorCritic(rlhf.Algorithm):
        needs_critic = True

        def advantages(self, batch):
            return batch.episode_rewards[:, None] - batch.values

    assert tiny.train(algorithm=ActorCritic()).metrics[-1]["critic/grad_norm"] > 0


def custom(**methods):
    return type("Own", (rlhf.Algorithm,), {"advantages": lambda self, batch: batch.episode_rewards} | methods)


def test_an_attribute_that_only_looks_like_a_setting_gets_a_warning(caplog):
    tiny.trainer(algorithm=custom(scale_rewards="none", loss_aggregation="constant"))
    assert "Give them as settings: scale_rewards." in caplog.text


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"algorithm": "grop"}, "Did you mean 'grpo'"),
        ({"algorithm": "grpo", "batch_size": 12}, "which for GRPO is 8"),
        ({"algorithm": "rloo", "group_size": 1}, "group_size is 1"),
        ({"resample_rounds": 1}, "group_size is 1"),
        ({"algorithm": tiny.lower_case}, "Derive it from that"),
        ({"algorithm": custom(advantages=rlhf.Algorithm.advantages, loss=lambda self, a, b: a)}, "has no advantages"),
        ({"algorithm": custom(advantages=lambda self: 0)}, r"def advantages\(self, batch\)"),
        ({"algorithm": custom(advantages=lambda self, batch: torch.ones(8, 1, 1))}, r"the shape \[8\] or"),
        (
            {"algorithm": custom(advantages=lambda self, batch: batch.reference_log_probs), "kl": {"coef": 0}},
            "not finite",
        ),
        ({"algorithm": custom(advantages=lambda self, batch: batch.values[:, 0])}, "set needs_critic"),
        (
            {"algorithm": custom(loss=lambda self, now, batch: now - batch.reference_log_probs), "kl": {"coef": 0}},
            "needs_ref",
        ),
        ({"num_generations": 4}, "Did you mean 'group_size'"),
        ({"algorithm": custom(loss=lambda self, log_probs, batch: log_probs.mean())}, r"returned the shape \[\]"),
        ({"algorithm": custom(loss=lambda self, log_probs, batch: batch.log_probs)}, "has no gradient"),
    ],
)
def test_a_mistake_in_an_algorithm_or_its_settings_is_named(settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.train(**settings)
