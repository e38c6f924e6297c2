"""Figures → words, when the reward is being paid for the wrong thing."""

from collections.abc import Iterator, Sequence

from rlhf.evaluation.figures import Names, Scores, Trial, gains
from rlhf.evaluation.statistics import interval
from rlhf.metrics.summary import Metrics, mean

FEWEST_EPISODES = 8  # with fewer, chance moves a share as far as rot does
# A figure, how far it must rise above its start, and what it is a share of.
SYMPTOMS = (
    ("text/repetition", 0.2, "of a completion's trigrams are repeats"),
    ("text/empty", 0.3, "of the completions are empty"),
    ("text/duplicates", 0.5, "of the completions are copies of another"),
    ("text/truncated", 0.5, "of the completions reach max_new_tokens"),
)
TEXT_FIGURES = ("episodes", "text/distinct_2", *(key for key, _, _ in SYMPTOMS))
REMEDY = "Read the completions. Then mend the reward, or raise kl.coef."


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
    # A larger sample is less distinct by itself.
    if late < early / 2 and now["episodes"] == first["episodes"]:
        symptoms["text/distinct_2"] = f"{late:.0%} of the bigrams are distinct, against {early:.0%}"
    return {key: f"The text is degrading: {text} at the start ({key}). {REMEDY}" for key, text in symptoms.items()}


def overoptimisation(
    trials: Sequence[Trial], names: Names, earlier: Scores, since: str, level: float = 0.95
) -> Iterator[tuple[str, str]]:
    """Each judge that has fallen by more than chance while the reward has risen, and a warning."""
    risen = mean(gains(trials, "reward", earlier)[0]) or 0
    for name in names.judges if risen > 0 else ():
        changes, clusters = gains(trials, f"judge/{name}", earlier)
        if (bounds := interval(changes, clusters, level=level)) and bounds[1] < 0:
            yield (
                f"judge/{name}",
                f"The reward is being exploited: since {since} it has risen by {risen:.3g}, while the judge '{name}' "
                f"has fallen by {-(mean(changes) or 0):.3g}. {REMEDY}",
            )
