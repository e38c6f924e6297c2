"""Which episodes go into samples.jsonl, and in what form."""

from collections.abc import Sequence
from typing import Any, Literal

from rlhf.episode import Episode, Prompt

LOGGED = {"train": 4, "eval": 32}  # the first so many valid episodes, and as many invalid ones
SHOWN = 4

Sample = dict[str, Any]


def samples(
    iteration: int, split: Literal["train", "eval"], prompts: Sequence[Prompt], episodes: Sequence[Episode]
) -> list[Sample]:
    valid, invalid = ([e for e in episodes if (e.failure is None) == wanted] for wanted in (True, False))
    return [
        {
            "iteration": iteration,
            "split": split,
            "prompt": prompts[episode.prompt_index].content,
            "completion": episode.completion,
            "reward": episode.score,
            "ending": episode.ending,
            "failure": episode.failure and episode.failure.cause,
        }
        for episode in valid[: LOGGED[split]] + invalid[: LOGGED[split]]
    ]


def before_and_after(logged: Sequence[Sample], last_iteration: int) -> list[tuple[Sample, Sample]]:
    """The first held-out prompts, not the best, each with its first and last completion."""
    before, after = (
        {repr(sample["prompt"]): sample for sample in logged if (sample["split"], sample["iteration"]) == ("eval", at)}
        for at in (0, last_iteration)
    )
    return [(before[prompt], after[prompt]) for prompt in before if prompt in after][:SHOWN]
