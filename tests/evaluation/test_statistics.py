from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from rlhf.evaluation.statistics import interval, pass_at, score_interval

PROMPTS, EVALUATIONS = 200, 1000
KNOWN = {
    "normal": stats.norm(1e9),
    "exponential": stats.expon(),
    "log-normal": stats.lognorm(1),
    "log-normal, wider": stats.lognorm(1.25),
    "Pareto": stats.lomax(3),
    "a classifier's probability": stats.beta(1, 0.05),
    "0/1 at 50%": stats.bernoulli(0.5),
    "0/1 at 90%": stats.bernoulli(0.9),
    "0/1 at 5%": stats.bernoulli(0.05),
    "0/1 at 1%": stats.bernoulli(0.01),
    "-1 or 1, at 2%": stats.rv_discrete(values=([-1, 1], [0.98, 0.02]))(),
}


def coverage_and_width(samples, truth, clusters):
    """The width is against the t-interval of the prompts' means."""
    bounds = np.array([score_interval(sample.tolist(), clusters) or (np.nan, np.nan) for sample in samples])
    means = samples.reshape(len(samples), PROMPTS, -1).mean(-1)
    t_width = 2 * stats.t.ppf(0.975, PROMPTS - 1) * stats.sem(means, axis=1)
    return ((bounds[:, 0] <= truth) & (truth <= bounds[:, 1])).mean(), np.nanmean(np.diff(bounds)) / t_width.mean()


@pytest.mark.parametrize("name", KNOWN)
def test_the_interval_covers_a_known_mean(name):
    samples = KNOWN[name].rvs((EVALUATIONS, PROMPTS), random_state=0)
    coverage, width = coverage_and_width(samples, KNOWN[name].mean(), range(PROMPTS))
    print(f"{name}: covers {coverage:.1%}, at {width:.2f} of the t-interval's width")
    assert coverage >= 0.93 and width <= 1.3


@pytest.mark.parametrize("binary", [False, True])
def test_the_interval_covers_the_mean_when_a_prompts_episodes_are_correlated(binary):
    chance = np.random.default_rng(0)
    ease = chance.beta(0.2, 0.8, (EVALUATIONS, PROMPTS)).repeat(4, axis=1)
    samples = (chance.random(ease.shape) < ease) * 1.0 if binary else ease + chance.normal(0, 0.05, ease.shape)
    coverage, width = coverage_and_width(samples, 0.2, np.arange(PROMPTS).repeat(4).tolist())
    print(f"four episodes a prompt, binary {binary}: covers {coverage:.1%}, at {width:.2f}")
    assert coverage >= 0.93 and width <= 1.3
    assert coverage_and_width(samples, 0.2, range(4 * PROMPTS))[0] < 0.85  # as if they were independent


def test_without_skew_the_interval_is_the_t_interval():
    values = [1, 2, 4, 6, 7]
    assert interval(values, range(5)) == pytest.approx(stats.t.interval(0.95, 4, 4, stats.sem(values)))


def test_copies_of_a_prompt_add_no_certainty():
    assert interval([1, 2, 9] * 5, "abc" * 5) == pytest.approx(interval([1, 2, 9], "abc"))


@pytest.mark.parametrize("successes", [0, 3, 200])
def test_a_share_has_wilsons_interval(successes):
    expected = stats.binomtest(successes, 200).proportion_ci(method="wilson")
    found = interval([1] * successes + [0] * (200 - successes), range(200), share=True)
    assert found == pytest.approx(tuple(expected), abs=5e-4)  # ours takes t where Wilson takes z


def test_one_prompt_has_no_interval():
    assert interval([], []) is None and interval([1, 2], "aa") is None


def test_equal_values_have_no_interval():
    assert interval([0] * 50, range(50)) is None and score_interval([0.1] * 50, range(50)) is None


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for passed in range(7):
        for k in range(1, 7):
            subsets = list(combinations([True] * passed + [False] * (6 - passed), k))
            assert pass_at(k, 6, passed) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.mark.parametrize("share", [0, 1, 1 + 1e-15])
def test_values_that_spread_around_a_share_of_none_or_all_get_its_interval(share):
    spread = interval([share - 0.25, share + 0.25] * 4, range(8), share=True)
    shrinkage = stats.t.ppf(0.975, 7) ** 2 / 8
    assert spread == pytest.approx((1 / (1 + shrinkage), 1) if share else (0, shrinkage / (1 + shrinkage)))
