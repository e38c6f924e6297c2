"""Held-out episodes → figures with their intervals."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlhf.config.evaluation import EvaluationSettings
from rlhf.episode import Prompt
from rlhf.errors import UsageError, suggestion
from rlhf.evaluation.pairing import Pairing, RowScores
from rlhf.evaluation.statistics import estimate, interval, pass_at, score_interval, share_interval
from rlhf.evaluation.trials import MetricNames, Trial
from rlhf.metrics.regressions import PART, WEIGHT
from rlhf.metrics.summary import Metrics, averaged, summarise

MOST_GROUPS = 100
LONGEST_LABEL = 80  # it stands in the key of each of its group's figures
SHARES = ("text/truncated", "text/empty")


def evaluation_metrics(
    trials: Sequence[Trial], names: MetricNames, baseline: RowScores, settings: EvaluationSettings
) -> Metrics:
    """Of all the sets together and, if they have names, of each."""
    pairings = [Pairing(trials, measure, baseline, names.parts.get(measure, 1) < 0) for measure in names.measures]
    line = _of_one_set(trials, names, pairings, settings)
    line |= {measure + WEIGHT: weight for measure, weight in names.parts.items()}
    for name, own in _grouped(trials, lambda trial: trial.held_out).items():
        if name:
            line |= {f"{name}/{key}": value for key, value in _of_one_set(own, names, pairings, settings).items()}
    return line


def _grouped(trials: Sequence[Trial], label: Callable[[Trial], str]) -> dict[str, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[label(trial)].append(trial)
    return groups


def _of_one_set(
    trials: Sequence[Trial], names: MetricNames, pairings: Sequence[Pairing], settings: EvaluationSettings
) -> Metrics:
    tokens = sum(sum(trial.episode.is_action) for trial in trials)
    trials = [trial for trial in trials if trial.episode.ending != "budget"]
    episodes, clusters = [trial.episode for trial in trials], [trial.cluster for trial in trials]
    line = {_out_of_the_way(key, names): value for key, value in summarise(episodes, names.rewards).items()}
    line |= {"tokens": tokens, "prompts": len(set(clusters))}
    for key, lists in averaged(episodes, names.rewards).items():
        values = [value for own in lists for value in own]
        members = [cluster for cluster, own in zip(clusters, lists, strict=True) for _ in own]
        method = share_interval if key in SHARES else score_interval if key.startswith("reward/") else interval
        line |= estimate(_out_of_the_way(key, names), values, members, method)
    for pairing in pairings:
        line |= _of_a_measure(trials, pairing)
    for name in names.judges:
        line[f"judge/{name}/invalid"] = sum(not isinstance(e.scores.judges.get(name, 0.0), float) for e in episodes)
    line |= _pass_rates(trials, settings.pass_score)
    for column in settings.by:
        line |= _by_column(trials, column, pairings)
    return line


def _out_of_the_way(key: str, names: MetricNames) -> str:
    """A reward may give a figure of its own under one of the names that we give it."""
    stem, _, name = key.rpartition("/")
    return f"{stem}/own_{name}" if name in ("gain", "prompts", "weight") and stem in names.parts else key


def _by_column(trials: Sequence[Trial], column: str, pairings: Sequence[Pairing]) -> Metrics:
    line: Metrics = {}
    for label, group in sorted(_grouped(trials, lambda trial: _label(trial.prompt.columns.get(column))).items()):
        found: Metrics = {"episodes": len(group)}
        for pairing in pairings:
            found |= _of_a_measure(group, pairing)
        line |= {f"by/{column}/{label}/{key}": value for key, value in found.items()}
    return line


def _of_a_measure(trials: Sequence[Trial], pairing: Pairing) -> Metrics:
    measure = pairing.measure
    scored = [(score, trial.cluster) for trial in trials if (score := trial.score(measure)) is not None]
    scores, members = [score for score, _ in scored], [cluster for _, cluster in scored]
    risen, clusters = pairing.gains(trials)
    gain = estimate(f"{measure}/gain", risen, clusters)
    if measure.startswith(PART):
        return estimate(measure, scores, members, score_interval) | gain | {f"{measure}/prompts": len(set(clusters))}
    wins = [0.5 if change == 0 else float(change > 0) for change in risen]
    return (
        estimate(f"{measure}/mean", scores, members, score_interval)
        | gain
        | estimate(f"{measure}/win_rate", wins, clusters, share_interval)
    )


def _pass_rates(trials: Sequence[Trial], pass_score: float | None) -> Metrics:
    """For k of 1, 2, 4 and so on, up to the fewest episodes that a row has. An invalid episode has not passed."""
    by_row, needed = defaultdict(list), 1 if pass_score is None else pass_score
    for trial in trials:
        by_row[trial.row, trial.cluster].append(trial.episode.score is not None and trial.episode.score >= needed)
    most, line = min(map(len, by_row.values()), default=0), Metrics()
    if most >= (2 if pass_score is None else 1):
        for k in sorted({*(2**power for power in range(most.bit_length())), most}):
            chances = [pass_at(k, len(passed), sum(passed)) for passed in by_row.values()]
            line |= estimate(f"pass@{k}", chances, [cluster for _, cluster in by_row], share_interval)
    return line


def _label(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    encoded = text.encode(errors="backslashreplace")  # JSON may hold half a surrogate pair, which UTF-8 cannot
    if len(text) > LONGEST_LABEL:
        return f"{encoded.decode()[:LONGEST_LABEL]}…{hashlib.sha256(encoded).hexdigest()[:8]}"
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
        for prompt in (prompt for prompts in sets.values() for prompt in prompts):
            labels.add(_label(prompt.columns.get(column)))
            if len(labels) > MOST_GROUPS:
                raise UsageError(
                    f"evaluation.by names '{column}', which has over {MOST_GROUPS} values. "
                    f"Add a column that puts them into at most {MOST_GROUPS} groups."
                )
