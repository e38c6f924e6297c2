"""This computes cluster-robust confidence intervals for a mean, and pass@k."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from rlhf.metrics.summary import Metrics, mean

# On the side of its long tail, an interval is longer than the t-interval's half by at most this factor.
MAX_STRETCH = 1.5
MIN_SAMPLES_FOR_BINARY = 20  # in a smaller sample, a score that can take many may well show only two
TAIL_WEIGHT = 1.25  # a sample's skewness is too low on average, most of all when its mean is


class Estimate(NamedTuple):
    value: float | None = None
    low: float | None = None
    high: float | None = None

    def named(self, key: str) -> Metrics:
        return {key: self.value, f"{key}_low": self.low, f"{key}_high": self.high}

    def including(self, point: float) -> "Estimate":
        """The same value, with an interval that reaches `point`."""
        ends = [end for end in self if end is not None]
        return Estimate(self.value, min(point, *ends), max(point, *ends)) if ends else self


def interval(
    values: Sequence[float], clusters: Sequence[Hashable], share: bool = False, level: float = 0.95
) -> tuple[float, float] | None:
    """An interval for the mean of values that may be correlated within a cluster. It takes two clusters that differ.

    `share` says that the values are from 0 to 1 by their nature, and are mostly one or the other.
    """
    numbers: dict[Hashable, int] = {}
    members = [numbers.setdefault(cluster, len(numbers)) for cluster in clusters]
    count = len(numbers)
    if count < 2:
        return None
    sample = np.asarray(values, dtype=np.float64)
    centre = float(sample.mean())
    t = float(stdtrit(count - 1, (1 + level) / 2))
    residuals = np.bincount(members, sample - centre) / len(sample)  # each cluster's part of the mean's error
    norm = float(np.linalg.norm(residuals))
    error = norm * math.sqrt(count / (count - 1))
    if share:
        centre = min(max(centre, 0), 1)  # adjusted values may spread around a share of 0 or 1
        variance = centre * (1 - centre)
        effective_size = variance / error**2 if min(error, variance) > 1e-9 else count
        return _wilson(centre, effective_size, t)
    if error <= 1e-14 * abs(centre):  # a rare outcome that has not been seen may be of any size
        return None
    # A sample that lacks the long tail has both a low mean and a low spread. So the variance is taken to grow with the
    # mean, at the rate that the skewness gives, as it does in Wilson's interval. The short side stays the t-interval's.
    tilt = TAIL_WEIGHT * t * float(((residuals / norm) ** 3).sum()) / 2
    stretch = min(abs(tilt) + math.hypot(1, tilt), MAX_STRETCH)
    below, above = (1, stretch) if tilt > 0 else (stretch, 1)
    return centre - below * t * error, centre + above * t * error


share_interval = partial(interval, share=True)


def score_interval(values: Sequence[float], clusters: Sequence[Hashable]) -> tuple[float, float] | None:
    """A reward that passes or fails is a share, whichever two numbers it uses."""
    seen = set(values)
    if seen <= {0, 1}:
        return share_interval(values, clusters)
    if len(seen) != 2 or len(values) < MIN_SAMPLES_FOR_BINARY:
        return interval(values, clusters)
    low, high = sorted(seen)
    bounds = share_interval([value == high for value in values], clusters)
    return bounds and (low + (high - low) * bounds[0], low + (high - low) * bounds[1])


def mean_estimate(
    values: Sequence[float], clusters: Sequence[Hashable], method: Callable[..., Any] = interval
) -> Estimate:
    return Estimate(mean(values), *(method(values, clusters) or ()))


def estimate(
    key: str, values: Sequence[float], clusters: Sequence[Hashable], method: Callable[..., Any] = interval
) -> Metrics:
    return mean_estimate(values, clusters, method).named(key)


def _wilson(share: float, trials: float, t: float) -> tuple[float, float]:
    """Wilson (1927). Unlike the t-interval, it is not empty when nothing, or everything, succeeds."""
    shrinkage = t * t / trials
    middle = (share + shrinkage / 2) / (1 + shrinkage)
    half_width = math.sqrt(shrinkage * share * (1 - share) + shrinkage * shrinkage / 4) / (1 + shrinkage)
    return max(min(middle - half_width, share), 0.0), min(max(middle + half_width, share), 1.0)


def pass_at(k: int, attempts: int, passed: int) -> float:
    """The chance that k of the attempts, drawn without replacement, hold one that passed (Chen et al. 2021)."""
    return 1 - math.comb(attempts - passed, k) / math.comb(attempts, k)
