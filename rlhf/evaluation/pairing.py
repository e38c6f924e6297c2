"""This compares an evaluation with an earlier one, row by row.

A policy can learn to break its grader, and the mean of the episodes that are left would then flatter it. So, as in
training, an episode that may have caused its outcome failure counts as the worst that was seen, here on both sides.
"""

from collections.abc import Sequence
from statistics import fmean

from rlhf.evaluation.trials import MetricNames, Trial, count_blamed, grouped, valid_scores

# A measure → a row's key → the mean of its valid scores.
# `failed/MEASURE` → a row's key → the share of its episodes that count as the worst, unless that is 0.
RowScores = dict[str, dict[str, float]]
FAILED = "failed/"
# A reward model rounds the same answer differently in another batch, and that is no win.
TIE = 1e-5  # of the scores' range


def row_scores(trials: Sequence[Trial], names: MetricNames) -> RowScores:
    scores: RowScores = {}
    for measure in names.measures:
        scores[measure], scores[FAILED + measure] = _means_and_failure_rates(trials, measure)
    return scores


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
        self._largest_tie = TIE * (max(seen, default=0.0) - min(seen, default=0.0))

        def with_failures(means: dict[str, float], failed: dict[str, float]) -> dict[str, float]:
            """Each row's mean, with its failed episodes counted as the worst."""
            means = {row: means.get(row, self._worst) for row in means | failed if row in now or row in then}
            return {row: mean + failed.get(row, 0) * (self._worst - mean) for row, mean in means.items()}

        self.now = with_failures(now, failed_now)
        self.then = with_failures(then, earlier.get(FAILED + measure, {}))

    def is_mostly_invalid(self, trials: Sequence[Trial]) -> bool:
        """A row to which the measure has applied on neither side does not count."""
        due = [trial for trial in trials if trial.row in self.then or trial.outcome(self.measure) is not None]
        return not due or 2 * len(valid_scores(due, self.measure)) < len(due)

    def gains(self, trials: Sequence[Trial]) -> tuple[list[float], list[str]]:
        """How much each row has risen, and each row's cluster. `trials` are all or some of the evaluation's."""
        if self.is_mostly_invalid(trials):
            return [], []
        clusters = {trial.row: trial.cluster for trial in trials if trial.row in self.now and trial.row in self.then}
        return [self.now[row] - self.then[row] for row in clusters], list(clusters.values())

    def wins(self, gains: Sequence[float]) -> list[float]:
        """1 for each gain that is a win, 0 for a loss, and a half for a tie."""
        return [0.5 if abs(gain) <= self._largest_tie else float(gain > 0) for gain in gains]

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
