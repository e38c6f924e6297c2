"""Rewards for the length of a completion. Reasoning counts, since it costs as much as the answer."""

from collections.abc import Sequence

from reward_models.inputs import Completion, whole_text
from reward_models.words import word_count


def brevity(completions: Sequence[Completion], scale: float = 400) -> list[float]:
    """Minus the length in characters, divided by `scale`. An empty answer scores best, so add it to another reward."""
    return [-len(whole_text(completion)) / scale for completion in completions]


def near_length(completions: Sequence[Completion], words: int = 20) -> list[float]:
    """1 at exactly `words` words, falling to 0 for an empty completion and towards 0 for a long one."""
    counts = [word_count(whole_text(completion)) for completion in completions]
    return [1.0 if count == words else min(count, words) / max(count, words) for count in counts]
