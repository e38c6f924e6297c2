"""Rewards for how much is written."""

from collections.abc import Sequence

Completion = str | list[dict[str, str]]  # messages, if the prompts are


def brevity(completions: Sequence[Completion], scale: float = 400) -> list[float]:
    """Minus the length in characters, over `scale`. Alone it is best met by silence, so it suits a sum of rewards."""
    return [-len(_text(completion)) / scale for completion in completions]


def near_length(completions: Sequence[Completion], words: int = 20) -> list[float]:
    """1 at exactly `words` words, falling to 0 for an empty completion and towards 0 for a long one."""
    counts = [len(_text(completion).split()) for completion in completions]
    return [min(count, words) / max(count, words) for count in counts]


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
