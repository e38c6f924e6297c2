"""This reads the held-out sets of a run or a command, and checks their overlap with the training prompts."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from rlhf.data.held_out import MAX_HELD_OUT, HeldOut, overlap, unique_prompts
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts
from rlhf.errors import UsageError

log = logging.getLogger(__name__)

HELD_OUT_PROMPTS = "held-out prompts"  # the name of their fingerprint
# An evaluation's metrics begin with these words, and so would those of a set with such a name.
TAKEN_NAMES = ("reward", "kl", "length", "turns", "tools", "text", "policy", "judge", "by")


def read_held_out(source: Any, column: str | None, setting: str, options: ReadOptions) -> HeldOut:
    if not isinstance(source, Mapping):
        return {"": read_prompts(source, column, setting, held_out=True, options=options)}
    for name in source or [""]:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,64}", name) or name in (*TAKEN_NAMES, "prompt"):
            raise UsageError(
                f"{setting} maps names to held-out sets, and {name!r:.70} cannot be one. Use letters, digits, - and _, "
                f"and none of prompt, {', '.join(TAKEN_NAMES)}."
            )
    return {
        name: read_prompts(rows, column, f"{setting}.{name}", held_out=True, options=options)
        for name, rows in source.items()
    }


def evaluated_rows(training: Prompts, held_out: Prompts, by_columns: bool) -> Prompts:
    """Each held-out prompt once. If there is only one prompt, `hold_out` gave `training` itself, whose copies stay."""
    return held_out[:MAX_HELD_OUT] if held_out is training else unique_prompts(held_out, by_columns)


def held_out_fingerprint(held_out: HeldOut) -> str:
    return " ".join(f"{name} {prompts.digest()}".strip() for name, prompts in held_out.items())


def warn_of_overlap(training: Prompts, held_out: HeldOut, warn: bool = True, by_columns: bool = False) -> int:
    shared = overlap(training, held_out, by_columns)
    if shared and warn:
        log.warning(
            f"{len(shared)} of {sum(map(len, held_out.values()))} held-out prompts are also trained on, so the "
            f"evaluation may flatter the model. The first is {shared[0].origin}."
        )
    return len(shared)
