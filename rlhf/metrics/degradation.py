"""This notices when the policy's text has become repetitive, empty or all alike."""

from rlhf.metrics.summary import Metrics

MIN_EPISODES = 8  # with fewer, chance moves a share as far as real degradation does
# A metric, how far it must rise above its start, and what it is a share of.
SYMPTOMS = (
    ("text/repetition", 0.2, "of a completion's trigrams are repeats"),
    ("text/empty", 0.3, "of the completions are empty"),
    ("text/duplicates", 0.5, "of the completions are copies of another"),
    ("text/truncated", 0.5, "of the completions reach max_new_tokens"),
)
TEXT_METRICS = ("episodes", "text/distinct_2", *(key for key, _, _ in SYMPTOMS))
REMEDY = "Read the completions. Then fix the reward or the data, or raise kl.coef (in DPO and KTO, beta)."
DIVERSITY_REMEDY = f"That is expected if the task's answers have a fixed form. {REMEDY}"
REMEDIES = {"text/distinct_2": DIVERSITY_REMEDY, "text/duplicates": DIVERSITY_REMEDY}


def degradation_warnings(first: Metrics, now: Metrics) -> dict[str, str]:
    """By metric, a warning for each way in which the text has degraded since `first`."""
    first_count = first.get("episodes") or 0
    count = now.get("episodes") or 0
    if min(first_count, count) < MIN_EPISODES:
        return {}
    symptoms = {}
    for key, rise, what in SYMPTOMS:
        early = first[key] or 0
        late = now[key] or 0
        if late > early + rise:
            symptoms[key] = f"{late:.0%} {what}, against {early:.0%}"
    early = first["text/distinct_2"] or 0
    late = now["text/distinct_2"] or 1
    if count > first_count:  # a larger sample is less distinct by itself
        symptoms.pop("text/duplicates", None)
    elif late < early / 2:
        symptoms["text/distinct_2"] = f"{late:.0%} of the bigrams are distinct, against {early:.0%}"
    return {
        key: f"The text is degrading: {text} at the start ({key}). {REMEDIES.get(key, REMEDY)}"
        for key, text in symptoms.items()
    }
