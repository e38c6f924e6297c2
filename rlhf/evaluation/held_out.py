"""This reads the held-out sets of a run or a command, and checks their overlap with the training prompts."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from rlhf.data.held_out import MAX_HELD_OUT, HeldOut, hold_out, overlap, unique_prompts
from rlhf.data.mixture import Mixture, check_set_names
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts

log = logging.getLogger(__name__)

HELD_OUT_PROMPTS = "held-out prompts"  # the name of their fingerprint


def read_held_out(source: Any, column: str | None, setting: str, options: ReadOptions) -> HeldOut:
    if not isinstance(source, Mapping):
        return {"": read_prompts(source, column, setting, held_out=True, options=options)}
    check_set_names(source, setting)
    return {
        name: read_prompts(rows, column, f"{setting}.{name}", held_out=True, options=options)
        for name, rows in source.items()
    }


def split_off(rows: Prompts, by_columns: bool) -> tuple[Prompts, HeldOut]:
    """The prompts to train on and the held-out sets, of a run that has no `eval_prompts`."""
    if isinstance(rows, Mixture):
        mixture, splits = rows.hold_out(by_columns)
        return mixture, {name: evaluated_rows(*split, by_columns) for name, split in splits.items()}
    training, others = hold_out(rows, by_columns)
    return training, {"": evaluated_rows(training, others, by_columns)}


def evaluated_rows(training: Prompts, held_out: Prompts, by_columns: bool) -> Prompts:
    """Each held-out prompt once. If there is only one prompt, `hold_out` gave `training` itself, whose copies stay."""
    return held_out[:MAX_HELD_OUT] if held_out is training else unique_prompts(held_out, by_columns)


def held_out_fingerprint(held_out: HeldOut) -> str:
    return " ".join(f"{name} {prompts.digest()}".strip() for name, prompts in held_out.items())


def warn_of_overlap(trained: Iterable[int], held_out: HeldOut, warn: bool = True, by_columns: bool = False) -> int:
    """`trained` are the hashes of the prompts that this run or an earlier stage trains on."""
    shared = overlap(trained, held_out, by_columns)
    if shared and warn:
        log.warning(
            f"{len(shared)} of {sum(map(len, held_out.values()))} held-out prompts are also trained on, so the "
            f"evaluation may flatter the model. The first is {shared[0].origin}."
        )
    return len(shared)
