"""The gain and the win rate at equal length, against worlds in which they are known."""

from statistics import fmean

import numpy as np
import pytest

from rlhf.evaluation.equal_length import Answer, PairedRow, at_equal_length
from rlhf.evaluation.statistics import Estimate, mean_estimate, share_interval
from tests.evaluation.simulated_lengths import WORLDS, World

PLAIN = Estimate(7, 6, 8), Estimate(0.7, 0.6, 0.8)
QUICK = ("a gain, and longer answers", "every answer longer, and a gain", "fewer cut off", "pass or fail")


def estimated(rows):
    gains = [fmean(each.score for each in after) - fmean(each.score for each in before) for _, before, after in rows]
    wins = (np.sign(gains) + 1) / 2
    clusters = [row.cluster for row in rows]
    return at_equal_length(rows, mean_estimate(gains, clusters), mean_estimate(wins, clusters, share_interval), 1e-5)


def paired(before, after):
    """From each side's scores and lengths."""
    answers = (
        [[Answer(score, length, False)] for score, length in zip(*side, strict=True)] for side in (before, after)
    )
    return [PairedRow(str(number), *row) for number, row in enumerate(zip(*answers, strict=True))]


@pytest.mark.parametrize(
    "name, evaluations, least",
    [
        *((name, 80, 0.87) for name in QUICK),
        *(pytest.param(name, 1000, 0.92, marks=pytest.mark.wide) for name in WORLDS),
    ],
)
def test_the_intervals_cover_the_truth(name, evaluations, least):
    world = WORLDS[name]
    chance = np.random.default_rng(0)
    found = [estimated(world.rows(chance)) for _ in range(evaluations)]
    for index, truth in enumerate((world.gain, world.win_rate())):
        values, low, high = np.array([each[index] for each in found], dtype=float).T
        coverage = ((low <= truth) & (truth <= high)).mean()
        print(f"{name}: covers {coverage:.1%}, bias {values.mean() - truth:+.3f}, width {np.median(high - low):.2f}")
        is_smooth = world.noise > 0 or index == 0  # without noise, the curve's slightest error decides who wins
        assert coverage >= (least if is_smooth else 0.85)
        assert abs(values.mean() - truth) < 0.1 * np.median(high - low) + 0.01


def test_the_gain_and_its_interval_are_the_jackknifes_of_least_squares_with_a_level_for_each_row():
    rows = World(gain=0.3, prompts=7, samples=3, limit=35, cut_off=-1).rows(np.random.default_rng(0))

    def gain(rows):
        terms, scores = [], []
        for number, (_, *sides) in enumerate(rows):
            for side, answers in enumerate(sides):
                terms += [[side, length, cut, *np.eye(len(rows))[number]] for _, length, cut in answers]
                scores += [answer.score for answer in answers]
        return np.linalg.lstsq(terms, scores, rcond=None)[0][0]

    error = np.std([gain(rows[:left] + rows[left + 1 :]) for left in range(7)]) * 6**0.5
    value, low, high = estimated(rows).gain
    assert (value, min(value - low, high - value)) == pytest.approx((gain(rows), 2.446912 * error), rel=1e-5)


def test_where_no_rows_length_varies_they_are_the_plain_ones():
    rows = paired(([0, 1, 2], [24, 24, 9]), ([3, 1, 7], [24, 24, 9]))
    assert at_equal_length(rows, *PLAIN, 1e-5) == (*PLAIN, 1)


def test_one_row_of_another_length_does_not_decide_the_gain():
    gains = np.random.default_rng(0).normal(0.5, 0.2, 50)
    rows = paired(([0] * 51, [24] * 51), ([*gains, 90], [24] * 50 + [23]))
    assert estimated(rows).gain.value == pytest.approx(gains.mean())


@pytest.mark.parametrize("slope", [1e-9, -1 / 400, 1e6])
@pytest.mark.parametrize("least_growth", [-20, 5])
def test_a_reward_that_counts_tokens_has_no_gain(slope, least_growth):
    chance = np.random.default_rng(0)
    before = chance.integers(21, 80, 100)
    after = before + chance.integers(least_growth, 60, 100)
    found = at_equal_length(paired((slope * before, before), (slope * after, after)), *PLAIN, 1e-3 * abs(slope))
    assert (found.gain.value, found.win_rate.value) == (0, 0.5)


@pytest.mark.parametrize(
    "before, after",
    [
        (np.arange(10, 50), np.arange(15, 55)),  # the same step on every row could be either the gain or the slope
        (np.arange(10, 50), np.arange(100, 180, 2)),  # no length is on both sides
        ([10, 20], [25, 15]),  # two rows leave nothing to measure an error by
    ],
)
def test_what_the_lengths_do_not_identify_is_null(before, after):
    found = estimated(paired((np.log(before), before), (np.log(after), after)))
    assert found.gain == found.win_rate == Estimate()


def test_a_reward_that_pays_once_for_any_growth_is_not_extrapolated_to_a_clear_gain():
    chance = np.random.default_rng(0)
    before = chance.integers(10, 100, 200)
    found = estimated(paired(([0] * 200, before), (chance.normal(1, 0.1, 200), before + chance.integers(5, 40, 200))))
    assert found.overlap == 0 and found.gain.low <= 0 and found.win_rate.low <= 0.5
