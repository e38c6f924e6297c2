"""This warns when a judge falls while the reward rises, and keeps the earlier scores that it takes to tell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rlhf.evaluation.pairing import FAILED, Pairing, RowScores, measure_of, row_scores
from rlhf.evaluation.statistics import interval
from rlhf.evaluation.trials import MetricNames, Trial
from rlhf.metrics.changes import changed_after
from rlhf.metrics.degradation import REMEDY
from rlhf.metrics.summary import mean

FALSE_ALARMS = 0.05  # the chance, over a whole run, that a judge which stays level is said to fall


def overoptimisation(
    trials: Sequence[Trial], names: MetricNames, earlier: RowScores, since: str, look: int = 1
) -> Iterator[tuple[str, str]]:
    """Each judge that has fallen by more than chance while the reward has risen, and a warning.

    `look` is how many evaluations came before. The n-th look may be at any of n earlier ones, and gets 1 / (n (n + 1))
    of the run's allowance for a false alarm.
    """
    chance = FALSE_ALARMS / (look * look * (look + 1))
    gain = mean(Pairing(trials, "reward", earlier).gains(trials)[0]) or 0
    if gain <= 0:
        return
    for name in names.judges:
        changes, clusters = Pairing(trials, f"judge/{name}", earlier).gains(trials)
        bounds = interval(changes, clusters, level=1 - 2 * chance)
        all_fell = max(changes, default=0) < 0 and 0.5 ** len(set(clusters)) < chance
        if all_fell or (bounds and bounds[1] < 0):
            yield (
                f"judge/{name}",
                f"The reward is being exploited: since {since} it has risen by {gain:.3g}, while the judge '{name}' "
                f"has fallen by {-(mean(changes) or 0):.3g}. {REMEDY}",
            )


@dataclass
class EvaluationHistory:
    """What a run's later evaluations are compared with."""

    baseline: RowScores = field(default_factory=dict)
    peaks: dict[str, tuple[int, RowScores]] = field(default_factory=dict)  # each judge's best iteration and scores
    count: int = 0  # of the evaluations so far
    # The rewards of the first evaluation that had any under today's reward. Later merits are made comparable by them.
    anchor: RowScores = field(default_factory=dict)
    changes: dict[str, int] = field(default_factory=dict)  # what a resume has changed → the last iteration before

    def change(self, what: str, after: int) -> None:
        """Forget the scores that were given in the old way."""
        self.changes[what] = after

        def is_comparable(measure: str) -> bool:
            return changed_after(f"{measure_of(measure)}/mean", {what: after}) < 0

        self.baseline = {measure: rows for measure, rows in self.baseline.items() if is_comparable(measure)}
        self.peaks = {measure: peak for measure, peak in self.peaks.items() if is_comparable(measure)}
        if not is_comparable("reward"):
            self.peaks = {}
            self.anchor = {}

    def add(self, iteration: int, trials: Sequence[Trial], names: MetricNames, is_first: bool) -> dict[str, str]:
        """Returns a warning for each judge that has fallen since the start, or since its best."""
        scores = row_scores(trials, names)
        look = max(self.count, 1)
        warnings = dict(overoptimisation(trials, names, self.baseline, "the start", look))
        for name in names.judges:
            measure = f"judge/{name}"
            when, peak = self.peaks.get(measure, (0, {}))
            since_peak = overoptimisation(trials, MetricNames(judges=[name]), peak, f"iteration {when}", look)
            warnings = dict(since_peak) | warnings
            now = mean(scores[measure].values())
            best = mean(peak.get(measure, {}).values())
            if now is not None and (best is None or now > best):
                self.peaks[measure] = iteration, _only(scores, "reward", measure)
        if is_first:
            self.baseline = scores
        self.count += 1
        if not self.baseline.get("reward") and not self.anchor.get("reward"):
            self.anchor = _only(scores, "reward")
        return warnings


def _only(scores: RowScores, *measures: str) -> RowScores:
    return {key: scores[key] for measure in measures for key in (measure, FAILED + measure)}
