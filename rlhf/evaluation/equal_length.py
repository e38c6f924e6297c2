"""This estimates what is left of a gain, and of a win rate, between answers of equal length.

The model is: score = the row's level + the gain, on the later side + a curve of the length + a step for being cut off.
Each row has its own level, so only answers to the same prompt shape the curve. Prompts that draw long answers may well
score higher for other reasons.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import stdtrit

from rlhf.evaluation.statistics import Estimate, interval, share_interval
from rlhf.metrics.length_doubt import lacks_overlap

Array = NDArray[np.float64]

MAX_SEGMENTS = 16  # of the curve, which is straight between quantiles of the lengths
ROWS_PER_SEGMENT = 4  # at least
RIDGE = 1e-10  # leaves at 0 a slope that no row shows
MIN_SEPARATION = 1e-6  # the share of the difference between the sides that their lengths do not predict


class Answer(NamedTuple):
    score: float
    length: int  # in tokens, over all turns
    truncated: bool


class PairedRow(NamedTuple):
    cluster: str
    before: Sequence[Answer]
    after: Sequence[Answer]


class AtEqualLength(NamedTuple):
    gain: Estimate = Estimate()
    win_rate: Estimate = Estimate()
    overlap: float | None = None  # the share of the prompts on which the length did not move the way it mostly did


def at_equal_length(rows: Sequence[PairedRow], gain: Estimate, win_rate: Estimate, tie: float) -> AtEqualLength:
    """`gain` and `win_rate` are the plain ones of these rows. A difference up to `tie` is rounding."""
    if not rows:
        return AtEqualLength()
    varied = [row for row in rows if len({answer[1:] for answer in (*row.before, *row.after)}) > 1]
    if not varied:
        return AtEqualLength(gain, win_rate, 1.0)
    prompts = len({row.cluster for row in rows})
    overlap = _count_overlapping(rows) / prompts
    fit = _Fit(rows, _knots(varied))
    if not fit.is_identified or _have_no_length_in_common(rows):
        return AtEqualLength(overlap=overlap)
    gain = Estimate(*(0.0 if end is not None and abs(end) <= tie else end for end in fit.gain()))
    win_rate = _win_rate(fit, [row.cluster for row in rows], tie)
    if lacks_overlap(overlap, prompts):  # then length may explain all of it
        return AtEqualLength(gain.including(0.0), win_rate.including(0.5), overlap)
    return AtEqualLength(gain, win_rate, overlap)


def _have_no_length_in_common(rows: Sequence[PairedRow]) -> bool:
    before = [answer.length for row in rows for answer in row.before]
    after = [answer.length for row in rows for answer in row.after]
    return max(before) < min(after) or max(after) < min(before)


def _count_overlapping(rows: Sequence[PairedRow]) -> int:
    """The prompts with a later answer that is no longer than an earlier one, or no shorter, whichever are fewer.

    The same is counted for being cut off, and the least count holds.
    """
    counts = []
    for size in (lambda answer: answer.length, lambda answer: answer.truncated):
        counts.append(len({row.cluster for row in rows if min(map(size, row.after)) <= max(map(size, row.before))}))
        counts.append(len({row.cluster for row in rows if max(map(size, row.after)) >= min(map(size, row.before))}))
    return min(counts)


def _knots(varied: Sequence[PairedRow]) -> Array:
    """Where the curve may bend. `varied` are the rows whose answers differ in length, since only they shape it."""
    count = len({row.cluster for row in varied})
    segments = max(min(math.isqrt(count), count // ROWS_PER_SEGMENT, MAX_SEGMENTS), 1)
    lengths = np.array([answer.length for row in varied for answer in (*row.before, *row.after)], dtype=np.float64)
    # The knots would pile up at a length that many answers have, such as the limit.
    distinct, counts = np.unique(lengths, return_counts=True)
    spread = distinct.repeat(np.minimum(counts, math.ceil(len(lengths) / segments)))
    return np.unique(np.quantile(spread, np.linspace(0, 1, segments + 1), method="nearest"))


def _sums(groups: NDArray[np.int64], weights: Array) -> sparse.csr_array:
    """The matrix (groups, items) that makes each group's weighted sum."""
    return sparse.csr_array((weights, (groups, np.arange(len(groups)))))


class _Fit:
    """Weighted least squares, in which each side of each row has the same weight, as it has in the plain gain."""

    def __init__(self, rows: Sequence[PairedRow], knots: Array) -> None:
        sides = [side for row in rows for side in (row.before, row.after)]
        sizes = np.array([len(side) for side in sides])
        side_of = np.arange(len(sides)).repeat(sizes)
        row_of = side_of // 2
        weights = 1 / sizes[side_of]
        scores, lengths, truncated = np.array([answer for side in sides for answer in side], dtype=np.float64).T
        ramps = np.clip((lengths[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
        table = np.column_stack([side_of % 2, ramps, truncated, scores])  # (answers, terms + 1)

        means = _sums(side_of, weights) @ table  # (sides, terms + 1)
        changes = means[1::2] - means[::2]
        self.gains: Array = changes[:, -1]  # (rows,)
        self.shifts: Array = changes[:, 1:-1]  # (rows, slopes)

        table -= ((means[1::2] + means[::2]) / 2)[row_of]
        numbers: dict[str, int] = {}
        cluster_of = np.array([numbers.setdefault(row.cluster, len(numbers)) for row in rows])
        by_cluster = _sums(cluster_of[row_of], weights)
        # (clusters, terms, terms + 1): each cluster's part of the normal equations
        moments = np.stack([by_cluster @ (table * term[:, None]) for term in table.T[:-1]], axis=1)
        total = moments.sum(0)
        terms = len(total)
        total[:, :-1] += np.diag([0.0] + [RIDGE * len(rows)] * (terms - 1))
        separation = 1 / (np.linalg.inv(total[:, :-1])[0, 0] * total[0, 0])
        unknowns = np.linalg.matrix_rank(moments.sum(0)[:, :-1], tol=RIDGE * len(rows))
        self.is_identified = bool(separation > MIN_SEPARATION and len(numbers) > unknowns)
        if self.is_identified:
            equations = np.concatenate([total[None], total - moments])
            solutions = np.linalg.solve(equations[..., :-1], equations[..., -1:])[..., 0]
            self.solution: Array = solutions[0]  # (terms,): the gain, and then the slopes
            # The jackknife allows for a few rows that decide a slope, which their small residuals would hide.
            self.influences: Array = (len(numbers) - 1) * (solutions[1:].mean(0) - solutions[1:])  # (clusters, terms)

    def gain(self) -> Estimate:
        gain = float(self.solution[0])
        pseudo_values = (gain + self.influences[:, 0]).tolist()
        return Estimate(gain, *(interval(pseudo_values, range(len(pseudo_values))) or ()))

    def slope_error(self) -> Array:
        """The change of the slopes that takes the part of the gain that is due to length to the end of its interval."""
        count = len(self.influences)
        errors = self.influences[:, 1:] / math.sqrt(count * (count - 1))
        of_the_part = errors @ self.shifts.mean(0)
        direction = of_the_part / (np.linalg.norm(of_the_part) or 1)
        return stdtrit(count - 1, 0.975) * direction @ errors


def _win_rate(fit: _Fit, clusters: Sequence[str], tie: float) -> Estimate:
    """The share of rows that win once the part of their gain that is due to length is taken off.

    Where scores come in steps, a part of a step turns only that share of ties into losses, and of wins into ties.
    """
    gaps = np.diff(np.unique([0.0, *np.abs(fit.gains)]))
    step = min(gaps[gaps > tie], default=math.inf)
    is_pass_or_fail = np.abs(fit.gains).max() <= step + tie  # a win is then linear in the gain

    def wins(slopes: Array) -> Array:
        gains = fit.gains - fit.shifts @ slopes
        shares = 0.5 + np.where(np.abs(gains) > tie, gains, 0) / (2 * step)
        return shares if is_pass_or_fail else shares.clip(0, 1)

    slopes = fit.solution[1:]
    error = fit.slope_error()
    rate, *others = (float(wins(slopes + sign * error).mean().clip(0, 1)) for sign in (0, -1, 1))
    by_row = wins(slopes)
    low, high = share_interval((by_row - by_row.mean() + rate).tolist(), clusters) or (0, 1)
    # The errors of the rows and of the slopes are independent, so their squares add up.
    below = math.hypot(rate - low, rate - min(rate, *others))
    above = math.hypot(high - rate, max(rate, *others) - rate)
    return Estimate(rate, max(rate - below, 0.0), min(rate + above, 1.0))
