"""Episodes → figures. They are computed on the episodes of all processes together, so no mean is a mean of means."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, pstdev

from rlhf.episode import Episode

Metrics = dict[str, float | None]  # no data is None, never NaN or 0


def mean(values: Iterable[float]) -> float | None:
    finite = [value for value in values if math.isfinite(value)]
    return fmean(finite) if finite else None


def without_nan(metrics: Mapping[str, float | None]) -> Metrics:
    return {key: value if value is not None and math.isfinite(value) else None for key, value in metrics.items()}


def summarise(episodes: Sequence[Episode], reward_names: Sequence[str]) -> Metrics:
    scores = [episode.score for episode in episodes if episode.score is not None]
    actions = [episode.actions for episode in episodes]
    bigrams = [pair for ids in actions for pair in pairwise(ids)]
    parts = {f"reward/part/{name}": mean(e.parts[name] for e in episodes if name in e.parts) for name in reward_names}
    return {
        "episodes": len(episodes),
        "reward/mean": mean(scores),
        "reward/std": pstdev(scores) if scores else None,
        "reward/invalid": len(episodes) - len(scores),
        **(parts if len(parts) > 1 else {}),
        "kl/mean": mean(sum(episode.kls) for episode in episodes),
        "length/mean": mean(map(len, actions)),
        "text/truncated": mean(episode.ending == "length" for episode in episodes),
        "text/empty": mean(not episode.completion.strip() for episode in episodes),
        "text/distinct_2": len(set(bigrams)) / len(bigrams) if bigrams else None,
        "policy/entropy": mean(entropy for episode in episodes for entropy in episode.entropies),
    }
