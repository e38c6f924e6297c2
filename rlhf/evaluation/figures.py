"""Held-out episodes → figures with their intervals."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.episode import Episode, Prompt
from rlhf.errors import UsageError, suggestion
from rlhf.evaluation.settings import EvaluationSettings
from rlhf.evaluation.statistics import estimate, interval, pass_at, score_interval, share_interval
from rlhf.metrics.summary import Metrics, averaged, summarise

MOST_GROUPS = 100
SHARES = ("text/truncated", "text/empty")

Scores = dict[str, dict[str, float]]  # "reward" or "judge/NAME" → a row's key → its mean score


class Trial(NamedTuple):
    held_out: str  # the set's name
    prompt: Prompt  # as it stands in the data
    episode: Episode
    has_environment: bool = False

    @property
    def row(self) -> str:
        return f"{self.held_out}/{self.episode.prompt_index}"

    @property
    def cluster(self) -> str:
        """Copies of a prompt are one prompt, unless an environment may have made different tasks of them."""
        if self.has_environment:
            return self.row
        content = self.prompt.content
        return content if isinstance(content, str) else json.dumps(content, default=str)

    def score(self, measure: str) -> float | None:
        found = self.episode.score if measure == "reward" else self.episode.judged.get(measure.removeprefix("judge/"))
        return found if isinstance(found, float) else None


class Names(NamedTuple):
    rewards: Sequence[str] = ()
    judges: Sequence[str] = ()

    @property
    def measures(self) -> list[str]:
        return ["reward", *(f"judge/{name}" for name in self.judges)]


def row_scores(trials: Sequence[Trial], names: Names) -> Scores:
    return {measure: _row_means(trials, measure) for measure in names.measures}


def _row_means(trials: Sequence[Trial], measure: str) -> dict[str, float]:
    by_row = defaultdict(list)
    for trial in trials:
        if (score := trial.score(measure)) is not None:
            by_row[trial.row].append(score)
    return {row: fmean(scores) for row, scores in by_row.items()}


def gains(trials: Sequence[Trial], measure: str, earlier: Scores) -> tuple[list[float], list[str]]:
    """For each row that has a score on both sides, how much it has risen. And that row's cluster."""
    now, then = _row_means(trials, measure), earlier.get(measure, {})
    clusters = {trial.row: trial.cluster for trial in trials if trial.row in now and trial.row in then}
    return [now[row] - then[row] for row in clusters], list(clusters.values())


def figures(trials: Sequence[Trial], names: Names, baseline: Scores, settings: EvaluationSettings) -> Metrics:
    """Of all the sets together and, if they have names, of each."""
    line = _of_one_set(trials, names, baseline, settings)
    for name in dict.fromkeys(trial.held_out for trial in trials if trial.held_out):
        own = [trial for trial in trials if trial.held_out == name]
        line |= {f"{name}/{key}": value for key, value in _of_one_set(own, names, baseline, settings).items()}
    return line


def _of_one_set(trials: Sequence[Trial], names: Names, baseline: Scores, settings: EvaluationSettings) -> Metrics:
    tokens = sum(sum(trial.episode.is_action) for trial in trials)
    trials = [trial for trial in trials if trial.episode.ending != "budget"]
    episodes, clusters = [trial.episode for trial in trials], [trial.cluster for trial in trials]
    line = summarise(episodes, names.rewards) | {"tokens": tokens, "prompts": len(set(clusters))}
    for key, lists in averaged(episodes, names.rewards).items():
        values = [value for own in lists for value in own]
        members = [cluster for cluster, own in zip(clusters, lists, strict=True) for _ in own]
        method = share_interval if key in SHARES else score_interval if key.startswith("reward/") else interval
        line |= estimate(key, values, members, method)
    for measure in names.measures:
        line |= _of_a_measure(trials, measure, baseline)
    for name in names.judges:
        line[f"judge/{name}/invalid"] = sum(not isinstance(e.judged.get(name, 0.0), float) for e in episodes)
    line |= _pass_rates(trials, settings.pass_score)
    for column in settings.by:
        groups = defaultdict(list)
        for trial in trials:
            groups[_label(trial.prompt.columns.get(column))].append(trial)
        for label, group in sorted(groups.items()):
            found: Metrics = {"episodes": len(group)}
            for measure in names.measures:
                found |= _of_a_measure(group, measure, baseline)
            line |= {f"by/{column}/{label}/{key}": value for key, value in found.items()}
    return line


def _of_a_measure(trials: Sequence[Trial], measure: str, baseline: Scores) -> Metrics:
    scored = [(score, trial.cluster) for trial in trials if (score := trial.score(measure)) is not None]
    scores, (risen, clusters) = [score for score, _ in scored], gains(trials, measure, baseline)
    wins = [0.5 if gain == 0 else float(gain > 0) for gain in risen]
    return (
        estimate(f"{measure}/mean", scores, [cluster for _, cluster in scored], score_interval)
        | estimate(f"{measure}/gain", risen, clusters)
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
    return value if isinstance(value, str) else json.dumps(value, default=str)


def check_columns(sets: Mapping[str, Sequence[Prompt]], settings: EvaluationSettings) -> None:
    known = list(dict.fromkeys(name for prompts in sets.values() for name in prompts[0].columns))
    for column in settings.by:
        if column not in known:
            raise UsageError(
                f"evaluation.by names '{column}', but the held-out data has only the columns {known}."
                f"{suggestion(column, known)} Name a column that it has, or set evaluation.by to null."
            )
        labels = {_label(prompt.columns.get(column)) for prompts in sets.values() for prompt in prompts}
        if len(labels) > MOST_GROUPS:
            raise UsageError(
                f"evaluation.by names '{column}', which has {len(labels)} values. "
                f"Add a column that puts them into at most {MOST_GROUPS} groups."
            )
