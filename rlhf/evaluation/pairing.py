"""An evaluation beside an earlier one, row by row.

A policy can learn to break its grader, and the mean of the episodes that are left would then flatter it. So, as in
training, an episode that may have caused its own failure counts as the worst that was seen, here on both sides.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rlhf.episode import Failure
from rlhf.evaluation.trials import MetricNames, Trial

# A measure → a row's key → the mean of its valid scores.
# `failed/MEASURE` → a row's key → the share of its episodes that count as the worst, unless that is 0.
RowScores = dict[str, dict[str, float]]
FAILED = "failed/"


def row_scores(trials: Sequence[Trial], names: MetricNames) -> RowScores:
    scores: RowScores = {}
    for measure in names.measures:
        scores[measure], scores[FAILED + measure] = _by_row(trials, measure)
    return scores


def _by_row(trials: Sequence[Trial], measure: str) -> tuple[dict[str, float], dict[str, float]]:
    valid: dict[str, list[float]] = defaultdict(list)
    failed: dict[str, int] = defaultdict(int)
    for trial in trials:
        if isinstance(found := trial.outcome(measure), Failure):
            failed[trial.row] += not found.blameless
        elif found is not None:
            valid[trial.row].append(found)
    shares = {row: count / (count + len(valid.get(row, ()))) for row, count in failed.items() if count}
    return {row: fmean(scores) for row, scores in valid.items()}, shares


class Pairing:
    """For one measure. `now` and `then` hold the rows that have a valid score on either side."""

    def __init__(self, trials: Sequence[Trial], measure: str, earlier: RowScores, is_penalty: bool = False) -> None:
        self.measure = measure
        self._trials = trials
        now, failed_now = _by_row(trials, measure)
        then, failed_then = earlier.get(measure, {}), earlier.get(FAILED + measure, {})
        seen = [*then.values(), *(score for trial in trials if (score := trial.score(measure)) is not None)]
        worst = (max if is_penalty else min)(seen, default=0.0)

        def filled(means: dict[str, float], failed: dict[str, float]) -> dict[str, float]:
            rows = (row for row in means | failed if row in now or row in then)
            return {row: (mean := means.get(row, worst)) + failed.get(row, 0) * (worst - mean) for row in rows}

        self.now, self.then = filled(now, failed_now), filled(then, failed_then) if then or failed_then else {}
        self._worst = worst

    def is_mostly_invalid(self, trials: Sequence[Trial]) -> bool:
        """A row to which the measure has applied on neither side does not count."""
        due = [trial for trial in trials if trial.row in self.then or trial.outcome(self.measure) is not None]
        return not due or 2 * sum(trial.score(self.measure) is not None for trial in due) < len(due)

    def gains(self, trials: Sequence[Trial]) -> tuple[list[float], list[str]]:
        """Of these, which are all or some of the evaluation's: how much each row has risen, and that row's cluster."""
        if self.is_mostly_invalid(trials):
            return [], []
        clusters = {trial.row: trial.cluster for trial in trials if trial.row in self.now and trial.row in self.then}
        return [self.now[row] - self.then[row] for row in clusters], list(clusters.values())

    def merit(self) -> float | None:
        """A mean that can be compared with other evaluations', whichever rows they played and could score."""
        if self.is_mostly_invalid(self._trials):
            return None
        missing = [score for row, score in self.then.items() if row not in self.now]
        gains, _ = self.gains(self._trials)
        if missing and gains:  # they are taken to have gained as the others have
            gain = fmean(gains)
            return fmean([*self.now.values(), *(score + gain for score in missing)])
        outcomes = (trial.outcome(self.measure) for trial in self._trials)
        counted = (own for own in outcomes if own is not None and not (isinstance(own, Failure) and own.blameless))
        return fmean(self._worst if isinstance(own, Failure) else own for own in counted)
