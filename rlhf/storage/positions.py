"""A checkpoint's name says how far its run had got."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.storage.migrations import State


class Position(NamedTuple):
    iteration: int  # how many iterations are done
    steps: int | None = None  # optimiser steps done in the next iteration's update, or None if that has not begun

    @property
    def name(self) -> str:
        return f"iteration-{self.iteration:08}" + ("" if self.steps is None else f"-step-{self.steps:06}")

    @staticmethod
    def of(path: Path) -> "Position":
        return Position(*map(int, re.findall(r"\d+", path.name)))

    @staticmethod
    def of_state(state: State) -> "Position":
        return Position(state["position"]["iteration"], state["position"]["steps"])


def is_checkpoint(path: Path) -> bool:
    return bool(re.fullmatch(r"iteration-\d{8}(-step-\d{6})?", path.name))


def list_checkpoints(folder: Path) -> list[Path]:
    """Returns the checkpoints in this folder, oldest first."""
    return sorted(filter(is_checkpoint, folder.glob("*")))


def first_iteration(branch_from: Any) -> int:
    """The iteration whose evaluation is a run's "before": 0, or that of the checkpoint that it branched from."""
    is_branch = isinstance(branch_from, str) and is_checkpoint(Path(branch_from))
    return Position.of(Path(branch_from)).iteration if is_branch else 0
