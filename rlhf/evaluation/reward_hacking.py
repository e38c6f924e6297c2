"""Figures → words, when the reward is being paid for the wrong thing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rlhf.evaluation.pairing import FAILED, Pairing, Scores, row_scores
from rlhf.evaluation.statistics import interval
from rlhf.evaluation.trials import Names, Trial
from rlhf.metrics.changes import changed_after
from rlhf.metrics.summary import Metrics, mean

FEWEST_EPISODES = 8  # with fewer, chance moves a share as far as rot does
FALSE_ALARMS = 0.05  # the chance, over a whole run, that a judge which stays level is said to fall
# A figure, how far it must rise above its start, and what it is a share of.
SYMPTOMS = (
    ("text/repetition", 0.2, "of a completion's trigrams are repeats"),
    ("text/empty", 0.3, "of the completions are empty"),
    ("text/duplicates", 0.5, "of the completions are copies of another"),
    ("text/truncated", 0.5, "of the completions reach max_new_tokens"),
)
TEXT_FIGURES = ("episodes", "text/distinct_2", *(key for key, _, _ in SYMPTOMS))
REMEDY = "Read the completions. Then mend the reward, or raise kl.coef."
SAMENESS = ("text/distinct_2", "text/duplicates")
UNLESS_FIXED = "Read the completions. Unless the task's answers have a fixed form, mend the reward or raise kl.coef."


def rot(first: Metrics, now: Metrics) -> dict[str, str]:
    """By figure, a warning for each way in which the text has degraded since `first`."""
    if min(first.get("episodes") or 0, now.get("episodes") or 0) < FEWEST_EPISODES:
        return {}
    symptoms = {
        key: f"{late:.0%} {what}, against {early:.0%}"
        for key, rise, what in SYMPTOMS
        if (late := now[key] or 0) > (early := first[key] or 0) + rise
    }
    late, early = now["text/distinct_2"] or 1, first["text/distinct_2"] or 0
    if (now["episodes"] or 0) > (first["episodes"] or 0):  # a larger sample is less distinct by itself
        symptoms.pop("text/duplicates", None)
    elif late < early / 2:
        symptoms["text/distinct_2"] = f"{late:.0%} of the bigrams are distinct, against {early:.0%}"
    return {
        key: f"The text is degrading: {text} at the start ({key}). {UNLESS_FIXED if key in SAMENESS else REMEDY}"
        for key, text in symptoms.items()
    }


def overoptimisation(
    trials: Sequence[Trial], names: Names, earlier: Scores, since: str, look: int = 1
) -> Iterator[tuple[str, str]]:
    """Each judge that has fallen by more than chance while the reward has risen, and a warning.

    `look` is how many evaluations came before. The n-th look may be at any of n earlier ones, and gets 1 / (n (n + 1))
    of the run's allowance for a false alarm.
    """
    chance = FALSE_ALARMS / (look * look * (look + 1))
    risen = mean(Pairing(trials, "reward", earlier).gains(trials)[0]) or 0
    for name in names.judges if risen > 0 else ():
        changes, clusters = Pairing(trials, f"judge/{name}", earlier).gains(trials)
        bounds = interval(changes, clusters, level=1 - 2 * chance)
        all_fell = max(changes, default=0) < 0 and 0.5 ** len(set(clusters)) < chance
        if all_fell or (bounds and bounds[1] < 0):
            yield (
                f"judge/{name}",
                f"The reward is being exploited: since {since} it has risen by {risen:.3g}, while the judge '{name}' "
                f"has fallen by {-(mean(changes) or 0):.3g}. {REMEDY}",
            )


@dataclass
class History:
    """What a run's later evaluations are compared with."""

    baseline: Scores = field(default_factory=dict)
    peaks: dict[str, tuple[int, Scores]] = field(default_factory=dict)  # of each judge: the iteration, and its scores
    count: int = 0
    # The rewards of the first evaluation that had any under today's reward. Later merits are made comparable by them.
    anchor: Scores = field(default_factory=dict)
    changes: dict[str, int] = field(default_factory=dict)  # what a resume has changed → the last iteration before

    def change(self, what: str, after: int) -> None:
        """Forget the scores that were given in the old way."""
        self.changes[what] = after

        def holds(measure: str) -> bool:
            return changed_after(f"{measure.removeprefix(FAILED)}/mean", {what: after}) < 0

        self.baseline = {measure: rows for measure, rows in self.baseline.items() if holds(measure)}
        self.peaks = {measure: peak for measure, peak in self.peaks.items() if holds(measure) and holds("reward")}
        self.anchor = self.anchor if holds("reward") else {}

    def add(self, iteration: int, trials: Sequence[Trial], names: Names) -> dict[str, str]:
        """Returns a warning for each judge that has fallen since the start, or since its best."""
        scores, look = row_scores(trials, names), max(self.count, 1)
        warnings = dict(overoptimisation(trials, names, self.baseline, "the start", look))
        for name in names.judges:
            measure = f"judge/{name}"
            when, then = self.peaks.get(measure, (0, {}))
            alone = names._replace(judges=[name])
            warnings = dict(overoptimisation(trials, alone, then, f"iteration {when}", look)) | warnings
            now, best = mean(scores[measure].values()), mean(then.get(measure, {}).values())
            if now is not None and (best is None or now > best):
                self.peaks[measure] = iteration, _only(scores, "reward", measure)
        self.baseline, self.count = self.baseline if iteration else scores, self.count + 1
        if not self.baseline.get("reward") and not self.anchor.get("reward"):
            self.anchor = _only(scores, "reward")
        return warnings


def _only(scores: Scores, *measures: str) -> Scores:
    return {key: scores[key] for measure in measures for key in (measure, FAILED + measure)}
