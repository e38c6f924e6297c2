"""This summarises episodes as metrics. It sees the episodes of all ranks together, so no mean is a mean of means."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise
from numbers import Integral
from statistics import fmean, pstdev
from typing import Any

from rlhf.episode import Episode
from rlhf.errors import UsageError

Metrics = dict[str, float | None]  # no data is None, never NaN or 0

# A rare metric is one that a reward or an environment gives for only one episode of a batch. These keep the log small.
MAX_RARE_METRICS = 256
MAX_RARE_NAME_LENGTH = 200


def mean(values: Iterable[float]) -> float | None:
    numbers = [value for value in values if math.isfinite(value)]
    return fmean(numbers) if numbers else None


def finite(value: Any) -> float | None:
    """Any kind of number as a plain one, or None. Raises TypeError for what is no number."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{value!r:.40} is not a number")
    try:
        number = math.nan if value is None else float(value)
    except OverflowError:
        return None
    except (ValueError, RuntimeError) as error:  # a tensor of several numbers
        raise TypeError(str(error)) from None
    if not math.isfinite(number):
        return None
    return int(value) if isinstance(value, Integral) else number


def without_nan(metrics: Mapping[str, Any]) -> Metrics:
    return {key: finite(value) for key, value in metrics.items()}


def prefixed(prefix: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def strict_json(value: Any) -> Any:
    """A copy that is valid JSON, with None for NaN and infinity. A user's columns may hold anything."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def joined(line: Metrics, added: Metrics, source: str) -> Metrics:
    """A user's metric must not silently take the place of another."""
    if taken := next((key for key in added if key in line), None):
        raise UsageError(f"{source} the metric '{taken}', which the line has already. Choose another name.")
    return line | added


def averaged(episodes: Sequence[Episode], reward_names: Sequence[str]) -> dict[str, list[list[float]]]:
    """For each metric that is a mean, the values that each episode adds to it."""
    actions = [episode.actions for episode in episodes]
    parts = _extra_metric_names(episodes, reward_names)
    if len(reward_names) > 1:  # a lone reward is the total
        parts = [*reward_names, *parts]
    dialogue_metrics: dict[str, list[list[float]]] = {
        "turns/mean": [[len(episode.turn_lengths)] for episode in episodes],
        "tools/calls": [[episode.dialogue.tool_calls] for episode in episodes],
        "tools/errors": [[len(episode.dialogue.tool_errors)] for episode in episodes],
    }
    has_dialogues = any(episode.messages or episode.dialogue.failure for episode in episodes)
    return {
        **(dialogue_metrics if has_dialogues else {}),
        "reward/mean": [[] if episode.score is None else [episode.score] for episode in episodes],
        **{f"reward/part/{name}": [[e.parts[name]] if name in e.parts else [] for e in episodes] for name in parts},
        "kl/mean": [[sum(episode.stats.kls)] if episode.stats.kls else [] for episode in episodes],
        "length/mean": [[len(ids)] for ids in actions],
        "text/truncated": [[episode.truncated] for episode in episodes],
        "text/empty": [[not e.completion.strip()] if any(e.is_action) else [] for e in episodes],
        "text/repetition": [_repeated_trigrams(ids) for ids in actions],
        "policy/entropy": [list(episode.stats.entropies) for episode in episodes],
    }


def _extra_metric_names(episodes: Sequence[Episode], reward_names: Sequence[str]) -> list[str]:
    counts = Counter(name for episode in episodes for name in episode.parts if name not in reward_names)
    rare = sorted(name for name, count in counts.items() if count == 1 and len(name) <= MAX_RARE_NAME_LENGTH)
    return sorted([*(name for name, count in counts.items() if count > 1), *rare[:MAX_RARE_METRICS]])


def _repeated_trigrams(ids: list[int]) -> list[float]:
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    return [1 - len(set(trigrams)) / len(trigrams)] if trigrams else []


def summarise(episodes: Sequence[Episode], reward_names: Sequence[str]) -> Metrics:
    scores = [episode.score for episode in episodes if episode.score is not None]
    actions = [tuple(episode.actions) for episode in episodes]
    bigrams = [pair for ids in actions for pair in pairwise(ids)]
    return {
        "episodes": len(episodes),
        "tokens": sum(map(len, actions)),
        **{key: mean(chain(*values)) for key, values in averaged(episodes, reward_names).items()},
        "reward/std": pstdev(scores) if scores else None,
        "reward/invalid": len(episodes) - len(scores),
        "text/distinct_2": len(set(bigrams)) / len(bigrams) if bigrams else None,
        "text/duplicates": 1 - len(set(actions)) / len(actions) if actions else None,
    }
