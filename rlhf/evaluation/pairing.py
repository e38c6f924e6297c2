"""This compares an evaluation with an earlier one, row by row.

A policy can learn to break its grader, and the mean of the episodes that are left would then flatter it. So, as in
training, an episode that may have caused its outcome failure counts as the worst that was seen, here on both sides.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rlhf.evaluation.equal_length import Answer, PairedRow
from rlhf.evaluation.trials import MetricNames, Trial, count_blamed, grouped, valid_scores

# A measure → a row's key → the mean of its valid scores.
# `failed/MEASURE` → a row's key → the share of its episodes that count as the worst, unless that is 0.
# `answers/MEASURE` → a row's key → the score, length and truncation of each episode that counts. None is the worst.
RowScores = dict[str, dict[str, Any]]
FAILED = "failed/"
ANSWERS = "answers/"
# A reward model rounds the same answer differently in another batch, and that is no win.
TIE = 1e-5  # of the scores' range


def row_scores(trials: Sequence[Trial], names: MetricNames) -> RowScores:
    scores: RowScores = {}
    for measure in names.measures:
        scores[measure], scores[FAILED + measure] = _means_and_failure_rates(trials, measure)
        scores[ANSWERS + measure] = _answers(trials, measure)
    return scores


def measure_of(key: str) -> str:
    """The measure that a key of `RowScores` is about."""
    return key.removeprefix(FAILED).removeprefix(ANSWERS)


def _answers(trials: Sequence[Trial], measure: str) -> dict[str, list[tuple[float | None, int, bool]]]:
    counted = [trial for trial in trials if trial.score(measure) is not None or trial.is_blamed(measure)]
    return {
        row: [(trial.score(measure), sum(trial.episode.is_action), trial.episode.truncated) for trial in group]
        for row, group in grouped(counted, lambda trial: trial.row).items()
    }


def _means_and_failure_rates(trials: Sequence[Trial], measure: str) -> tuple[dict[str, float], dict[str, float]]:
    means = {}
    failure_rates = {}
    for row, group in grouped(trials, lambda trial: trial.row).items():
        if scores := valid_scores(group, measure):
            means[row] = fmean(scores)
        if failures := count_blamed(group, measure):
            failure_rates[row] = failures / (failures + len(scores))
    return means, failure_rates


class Pairing:
    """Pairs one measure. `now` and `then` hold the score of each row that has a valid one on either side."""

    def __init__(self, trials: Sequence[Trial], measure: str, earlier: RowScores, is_penalty: bool = False) -> None:
        self.measure = measure
        self._trials = trials
        now, failed_now = _means_and_failure_rates(trials, measure)
        then = earlier.get(measure, {})
        seen = [*then.values(), *valid_scores(trials, measure)]
        self._worst = (max if is_penalty else min)(seen, default=0.0)
        self.largest_tie = TIE * (max(seen, default=0.0) - min(seen, default=0.0))

        def with_failures(means: dict[str, float], failed: dict[str, float]) -> dict[str, float]:
            """Each row's mean, with its failed episodes counted as the worst."""
            means = {row: means.get(row, self._worst) for row in means | failed if row in now or row in then}
            return {row: mean + failed.get(row, 0) * (self._worst - mean) for row, mean in means.items()}

        self.now = with_failures(now, failed_now)
        self.then = with_failures(then, earlier.get(FAILED + measure, {}))
        self._earlier_answers = earlier.get(ANSWERS + measure, {})

    def is_mostly_invalid(self, trials: Sequence[Trial]) -> bool:
        """A row to which the measure has applied on neither side does not count."""
        due = [trial for trial in trials if trial.row in self.then or trial.outcome(self.measure) is not None]
        return not due or 2 * len(valid_scores(due, self.measure)) < len(due)

    def gains(self, trials: Sequence[Trial]) -> tuple[list[float], list[str]]:
        """How much each row has risen, and each row's cluster. `trials` are all or some of the evaluation's."""
        clusters = self._paired(trials)
        return [self.now[row] - self.then[row] for row in clusters], list(clusters.values())

    def rows(self, trials: Sequence[Trial]) -> list[PairedRow]:
        """The answers behind `gains`, or none if the earlier evaluation was stored without its lengths."""
        if not self._earlier_answers:
            return []
        later_answers = _answers(trials, self.measure)

        def scored(answers: Sequence[Any]) -> list[Answer]:
            return [Answer(self._worst if score is None else score, *size) for score, *size in answers]

        return [
            PairedRow(cluster, scored(self._earlier_answers[row]), scored(later_answers[row]))
            for row, cluster in self._paired(trials).items()
            if row in later_answers
        ]

    def _paired(self, trials: Sequence[Trial]) -> dict[str, str]:
        """Each row that can be compared → its cluster."""
        if self.is_mostly_invalid(trials):
            return {}
        return {trial.row: trial.cluster for trial in trials if trial.row in self.now and trial.row in self.then}

    def wins(self, gains: Sequence[float]) -> list[float]:
        """1 for each gain that is a win, 0 for a loss, and a half for a tie."""
        return [0.5 if abs(gain) <= self.largest_tie else float(gain > 0) for gain in gains]

    def merit(self) -> float | None:
        """A mean that can be compared with other evaluations', whichever rows they sampled and could score."""
        if self.is_mostly_invalid(self._trials):
            return None
        missing = [score for row, score in self.then.items() if row not in self.now]
        gains, _ = self.gains(self._trials)
        if missing and gains:  # they are taken to have gained as the others have
            gain = fmean(gains)
            return fmean([*self.now.values(), *(score + gain for score in missing)])
        failed = [self._worst] * count_blamed(self._trials, self.measure)
        return fmean(valid_scores(self._trials, self.measure) + failed)
