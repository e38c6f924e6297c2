"""Noticing when the policy's text has become repetitive, empty or all alike."""

from rlhf.metrics.summary import Metrics

FEWEST_EPISODES = 8  # with fewer, chance moves a share as far as rot does
# A figure, how far it must rise above its start, and what it is a share of.
SYMPTOMS = (
    ("text/repetition", 0.2, "of a completion's trigrams are repeats"),
    ("text/empty", 0.3, "of the completions are empty"),
    ("text/duplicates", 0.5, "of the completions are copies of another"),
    ("text/truncated", 0.5, "of the completions reach max_new_tokens"),
)
TEXT_METRICS = ("episodes", "text/distinct_2", *(key for key, _, _ in SYMPTOMS))
REMEDY = "Read the completions. Then mend the reward, or raise kl.coef."
SAMENESS = ("text/distinct_2", "text/duplicates")
UNLESS_FIXED = "Read the completions. Unless the task's answers have a fixed form, mend the reward or raise kl.coef."


def degradation_warnings(first: Metrics, now: Metrics) -> dict[str, str]:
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
