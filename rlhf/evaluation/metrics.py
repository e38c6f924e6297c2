"""This computes an evaluation's metrics, with their confidence intervals, from its episodes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from rlhf.config.evaluation import EvaluationSettings
from rlhf.episode import Failure, Prompt
from rlhf.errors import UsageError, suggestion
from rlhf.evaluation.equal_length import at_equal_length
from rlhf.evaluation.pairing import Pairing, RowScores
from rlhf.evaluation.statistics import estimate, interval, mean_estimate, pass_at, score_interval, share_interval
from rlhf.evaluation.trials import MetricNames, Trial, grouped, valid_scores
from rlhf.metrics.length_doubt import OVERLAP
from rlhf.metrics.regressions import PART, WEIGHT
from rlhf.metrics.summary import Metrics, averaged, prefixed, summarise

MAX_GROUPS = 100
MAX_LABEL_LENGTH = 80  # a label is part of the key of each of its group's metrics
INTERVALS = {"text/truncated": share_interval, "text/empty": share_interval}  # these metrics are proportions
NAMES_OF_A_PART = ("gain", "gain_at_equal_length", "prompts", "weight")


def evaluation_metrics(
    trials: Sequence[Trial], names: MetricNames, baseline: RowScores, settings: EvaluationSettings
) -> Metrics:
    """The metrics of all the held-out sets together and, if the sets have names, of each."""
    pairings = [Pairing(trials, measure, baseline, names.parts.get(measure, 1) < 0) for measure in names.measures]
    metrics = _set_metrics(trials, names, pairings, settings)
    metrics |= {measure + WEIGHT: weight for measure, weight in names.parts.items()}
    for name, group in grouped(trials, lambda trial: trial.held_out).items():
        if name:
            metrics |= prefixed(name, _set_metrics(group, names, pairings, settings))
    return metrics


def _set_metrics(
    trials: Sequence[Trial], names: MetricNames, pairings: Sequence[Pairing], settings: EvaluationSettings
) -> Metrics:
    tokens = sum(sum(trial.episode.is_action) for trial in trials)
    trials = [trial for trial in trials if trial.episode.ending != "budget"]  # of those, only the tokens count
    episodes = [trial.episode for trial in trials]
    clusters = [trial.cluster for trial in trials]
    metrics = {_without_clash(key, names): value for key, value in summarise(episodes, names.rewards).items()}
    metrics |= {"tokens": tokens, "prompts": len(set(clusters))}
    for key, by_episode in averaged(episodes, names.rewards).items():
        value_clusters = [cluster for cluster, values in zip(clusters, by_episode, strict=True) for _ in values]
        method = score_interval if key.startswith("reward/") else INTERVALS.get(key, interval)
        metrics |= estimate(_without_clash(key, names), list(chain(*by_episode)), value_clusters, method)
    metrics |= _measure_metrics(trials, pairings)
    for name in names.judges:
        metrics[f"judge/{name}/invalid"] = sum(isinstance(e.scores.judges.get(name), Failure) for e in episodes)
    metrics |= _pass_rates(trials, settings.pass_score)
    for column in settings.by:
        groups = grouped(trials, lambda trial: _label(trial.prompt.columns.get(column)))  # noqa: B023 (called at once)
        for label, group in sorted(groups.items()):
            metrics |= prefixed(f"by/{column}/{label}", {"episodes": len(group)} | _measure_metrics(group, pairings))
    return metrics


def _without_clash(key: str, names: MetricNames) -> str:
    """Rename a metric that a reward returns under one of the names that an evaluation uses for that reward."""
    stem, _, name = key.rpartition("/")
    return f"{stem}/own_{name}" if name in NAMES_OF_A_PART and stem in names.parts else key


def _measure_metrics(trials: Sequence[Trial], pairings: Sequence[Pairing]) -> Metrics:
    """The mean of the reward, of each of its parts and of each judge, and their gains over the baseline."""
    metrics: Metrics = {}
    for pairing in pairings:
        measure = pairing.measure
        is_part = measure.startswith(PART)
        scores = valid_scores(trials, measure)
        clusters = [trial.cluster for trial in trials if trial.score(measure) is not None]
        metrics |= estimate(measure if is_part else f"{measure}/mean", scores, clusters, score_interval)
        gains, clusters = pairing.gains(trials)
        gain = mean_estimate(gains, clusters)
        win_rate = mean_estimate(pairing.wins(gains), clusters, share_interval)
        adjusted = at_equal_length(pairing.rows(trials), gain, win_rate, pairing.largest_tie)
        metrics |= gain.named(f"{measure}/gain") | adjusted.gain.named(f"{measure}/gain_at_equal_length")
        if is_part:
            metrics[f"{measure}/prompts"] = len(set(clusters))
        else:
            metrics |= win_rate.named(f"{measure}/win_rate")
            metrics |= adjusted.win_rate.named(f"{measure}/win_rate_at_equal_length")
        if measure == "reward":
            metrics[OVERLAP] = adjusted.overlap
    return metrics


def _pass_rates(trials: Sequence[Trial], pass_score: float | None) -> Metrics:
    """pass@k for k of 1, 2, 4 and so on, up to the fewest episodes that a row has. An invalid one has not passed."""
    rows = grouped(trials, lambda trial: trial.row).values()
    max_k = min(map(len, rows), default=0)
    if max_k < (2 if pass_score is None else 1):
        return {}
    threshold = 1 if pass_score is None else pass_score
    metrics: Metrics = {}
    for k in sorted({*(2**power for power in range(max_k.bit_length())), max_k}):
        chances = [pass_at(k, len(row), sum(s >= threshold for s in valid_scores(row, "reward"))) for row in rows]
        metrics |= estimate(f"pass@{k}", chances, [row[0].cluster for row in rows], share_interval)
    return metrics


def _label(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    encoded = text.encode(errors="backslashreplace")  # JSON may hold half a surrogate pair, which UTF-8 cannot
    if len(text) > MAX_LABEL_LENGTH:
        return f"{encoded.decode()[:MAX_LABEL_LENGTH]}…{hashlib.sha256(encoded).hexdigest()[:8]}"
    return encoded.decode()


def check_columns(sets: Mapping[str, Sequence[Prompt]], settings: EvaluationSettings) -> None:
    known = list(dict.fromkeys(name for prompts in sets.values() for name in prompts[0].columns))
    for column in settings.by:
        if column not in known:
            raise UsageError(
                f"evaluation.by names '{column}', but the held-out data has only the columns {known}."
                f"{suggestion(column, known)} Name a column that it has, or set evaluation.by to null."
            )
        labels: set[str] = set()
        for prompt in chain(*sets.values()):
            labels.add(_label(prompt.columns.get(column)))
            if len(labels) > MAX_GROUPS:
                raise UsageError(
                    f"evaluation.by names '{column}', which has over {MAX_GROUPS} values. "
                    f"Add a column that puts them into at most {MAX_GROUPS} groups."
                )
