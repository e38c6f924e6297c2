"""Each expected value is worked from the equation, or comes from NumPy or torch.distributions."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence

import rlhf
from rlhf.algorithms.advantages import gae, mean_of_the_others
from rlhf.algorithms.kl import KLController, entropy, estimated_kl, kl_and_entropy
from rlhf.algorithms.losses import clipped_policy_loss, clipped_value_loss, importance_ratio
from rlhf.algorithms.objective import Objective
from rlhf.algorithms.statistics import explained_variance, masked_mean, masked_sum, masked_variance, whiten
from rlhf.batch import Batch
from rlhf.config.algorithm import KLSettings
from rlhf.config.rewards import RewardSettings
from rlhf.config.training import LearnerSettings
from rlhf.episode import Episode, EpisodeId, Scores, TokenStats
from rlhf.models.critic import Moments
from rlhf.optim.optimizer import lr_factor
from rlhf.rewards.shaping import assign_rewards
from rlhf.rl.algorithm_choice import build_algorithm
from rlhf.utils.row_splitting import micro_batches

T = torch.tensor


def batch_of(*rows, value=0.0):
    """Each row is (is_action as a string of 0 and 1, score, group)."""
    episodes = []
    for number, (pattern, score, group) in enumerate(rows):
        actions = pattern.count("1")
        episode = Episode(EpisodeId(0, 0, number), 0, group, [7] * len(pattern), [c == "1" for c in pattern])
        stats = TokenStats([-1.0] * actions, [-1.0] * actions, reference_log_probs=[-1.5] * actions)
        episodes.append(replace(episode, scores=Scores(reward=score), stats=stats))
    batch = Batch.of(*zip(*assign_rewards(episodes, RewardSettings(reward=len, missing_eos_penalty=0)), strict=True))
    return replace(batch, values=torch.full(batch.mask.shape, value))


def ppo(**settings):
    config = rlhf.Config(model="unused", prompts=[], reward=len, **{"whiten_advantages": False} | settings)
    return Objective(build_algorithm(config)[0])


@pytest.mark.parametrize("pattern", ["00111", "0100101"], ids=["one turn", "tokens between actions"])
def test_pitfall_5_score_lands_on_the_last_action(pattern):
    batch = ppo(lam=0.5).with_advantages(batch_of((pattern, 1.0, 0), ("011111", 0.0, 1), value=0.5))
    assert batch.advantages[0].tolist() == [0.125, 0.25, 0.5, 0, 0]
    assert batch.returns[0, :3].tolist() == [0.625, 0.75, 1.0]


@given(st.integers(1, 6), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_gae_is_the_discounted_sum_of_td_errors(length, gamma, lam, seed):
    rewards, values = np.random.default_rng(seed).normal(size=(2, 6))
    after = [*values[1:length], 0]
    errors = [rewards[t] + gamma * after[t] - values[t] for t in range(length)]
    expected = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(length)]
    found = gae(T(rewards)[None], T(values)[None], torch.arange(6)[None] < length, gamma, lam)
    assert found[0, :length].tolist() == pytest.approx(expected)


def test_kl_penalty_is_the_sampled_log_ratio_on_every_token():
    batch = ppo().penalised(batch_of(("0111", 1.0, 0)), kl_coef=0.2)
    assert batch.rewards[0].tolist() == pytest.approx([-0.1, -0.1, 0.9])


def test_kl_in_the_loss_leaves_the_rewards_alone():
    algorithm = ppo(kl={"placement": "loss"})
    batch = algorithm.penalised(batch_of(("01", 1.0, 0)), kl_coef=0.2)
    assert batch.rewards.tolist() == [[1.0]]
    assert algorithm.loss(batch.log_probs, batch, 0.2).item() == pytest.approx(0.2 * (math.exp(-0.5) + 0.5 - 1))


def test_group_baseline_removes_what_the_prompt_gave():
    rows = [("011", 10.0, 0), ("011", 12.0, 0), ("011", 14.0, 0), ("011", 1.0, 5), ("011", 0.0, 5), ("011", 3.0, 9)]
    batch = ppo(lam=1).with_advantages(batch_of(*rows, value=2.0))
    assert batch.advantages[:, 0].tolist() == [-3, 0, 3, 1, -1, 1]
    assert batch.returns[:, 0].tolist() == [10, 12, 14, 1, 0, 3]
    assert mean_of_the_others(T([1.0, 5, 3]), T([4, 0, 4])).tolist() == [3, 0, 1]


@pytest.mark.parametrize(
    "ratio, advantage, loss, slope",
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0)],
)
def test_the_clipped_policy_loss_and_its_slope_follow_ppos_equation(ratio, advantage, loss, slope):
    log_prob = T(math.log(ratio) - 1, requires_grad=True)
    found = clipped_policy_loss((log_prob + 1).exp(), T(float(advantage)), 0.2, 0.2)
    found.backward()
    assert (found.item(), log_prob.grad.item()) == pytest.approx((loss, slope))


@pytest.mark.parametrize("value, loss", [(0.1, 0.405), (0.9, 0.32), (-1.0, 2.0), (3.0, 2.0)])
def test_the_value_loss_is_the_worse_of_the_clipped_and_unclipped_errors(value, loss):
    assert clipped_value_loss(T(value), T(0.0), T(1.0), 0.2).item() == pytest.approx(loss)


@pytest.mark.parametrize("level", ["token", "sequence", "product"])
def test_pitfall_10_log_ratios_are_clamped_before_exp(level):
    log_probs = T([0.0, -500.0], requires_grad=True)
    old = T([-500.0, 0.0])
    ratio = importance_ratio(log_probs[:, None], old[:, None], T([[True]] * 2), level)[:, 0]
    loss = clipped_policy_loss(ratio, T([-1.0, 1.0]), 0.2, 0.2) + estimated_kl(log_probs, old)
    loss.sum().backward()
    assert loss.isfinite().all() and log_probs.grad.isfinite().all()


def test_the_exact_kl_and_entropy_equal_their_definitions():
    logits = torch.randn(2, 5, 11, generator=torch.Generator().manual_seed(0))
    logits[:, :, 3] = -torch.inf
    p, q = (Categorical(logits=part) for part in logits)
    with torch.autocast("cpu"):  # which must not lower their precision
        found = (*kl_and_entropy(p.logits.clone(), q.logits.clone()), entropy(p.logits))
    torch.testing.assert_close(found, (kl_divergence(p, q), p.entropy(), p.entropy()))


@pytest.mark.parametrize("kl, episodes, coef", [(60, 10, 0.102), (0, 10, 0.098), (6.6, 50, 0.105), (60, 9999, 0.12)])
def test_the_kl_coefficient_adapts_only_with_a_target(kl, episodes, coef):
    adaptive, fixed = (KLController(KLSettings(coef=0.1, target=target, horizon=100)) for target in (6, None))
    adaptive.update(kl, episodes)
    fixed.update(kl, episodes)
    assert (adaptive.coef, fixed.coef) == pytest.approx((coef, 0.1))


@pytest.mark.parametrize(
    "kind, after", [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_the_learning_rate_warms_up_and_then_decays(kind, after):
    settings = LearnerSettings(lr_scheduler_type=kind, warmup_iterations=3)
    assert [
        lr_factor(settings.lr_scheduler_type, settings.warmup_iterations, done, 6) for done in range(6)
    ] == pytest.approx([0.25, 0.5, 0.75, *after])


def test_pitfall_9_nan_at_masked_positions_changes_nothing():
    clean = batch_of(("011", 1.0, 0), ("0011111", -2.0, 0), ("01", 0.5, 1), value=0.3)
    names = ("log_probs", "reference_log_probs", "rewards", "values")
    dirty = replace(clean, **{name: getattr(clean, name).masked_fill(~clean.mask, torch.nan) for name in names})

    def results(batch):
        algorithm = ppo(whiten_advantages=True)
        batch = algorithm.with_advantages(algorithm.penalised(batch, 0.1))
        flat = torch.linspace(-1.2, -0.8, 8, requires_grad=True)
        loss = masked_sum(algorithm.loss(batch.scatter(flat), batch, 0.1), batch.mask)
        loss.backward()
        fit = explained_variance(batch.values, batch.returns, batch.mask)
        return batch.advantages.tolist(), loss.item(), flat.grad.tolist(), fit

    assert results(dirty) == results(clean)


@pytest.mark.parametrize("values", [[], [3.0], [0.0, 0.0], [0.1] * 7], ids=["none", "one", "zeros", "constant"])
def test_pitfall_9_statistics_are_defined_without_spread(values):
    tensor = T([*values, torch.nan])
    mask = ~tensor.isnan()
    assert masked_mean(tensor, mask).item() == pytest.approx(values[0] if values else 0)
    assert masked_variance(tensor, mask).item() == pytest.approx(0)
    assert whiten(tensor, mask).tolist() == [0] * len(tensor)


@given(st.integers(0, 99), st.sampled_from([1e-12, 1, 1e12]))
def test_whitening_equals_numpy_at_any_scale(seed, scale):
    values = np.random.default_rng(seed).normal(3, size=9)
    found = whiten(T(values * scale).float(), torch.arange(9) < 6)
    assert found[:6].tolist() == pytest.approx((values[:6] - values[:6].mean()) / values[:6].std(), abs=1e-4)


@given(st.lists(st.lists(st.integers(-99, 99), min_size=1, max_size=5), min_size=1, max_size=4))
def test_merged_moments_equal_numpy(parts):
    merged, joined = Moments.merged([Moments.of(T(part)) for part in parts]), np.concatenate(parts)
    assert (merged.mean.item(), merged.variance.item()) == pytest.approx((joined.mean(), joined.var()), 1e-5, 1e-4)


@given(st.lists(st.integers(1, 50), max_size=20), st.integers(1, 120))
def test_micro_batches_hold_each_row_once_within_the_budget(lengths, budget):
    batches = micro_batches(lengths, budget)
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    assert all(len(rows) == 1 or len(rows) * max(lengths[row] for row in rows) <= budget for rows in batches)
