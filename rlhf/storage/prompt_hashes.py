"""Stores the hashes of the prompts that a run, and each stage before it, has trained on."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.storage import disk
from rlhf.storage.own_runs import state_folder
from rlhf.storage.run_files import MODEL_NOTE, TRAINED_PROMPTS


def write(run: Path, hashes: Iterable[int]) -> None:
    with disk.atomically(run / TRAINED_PROMPTS) as draft, draft.open("wb") as file:
        np.save(file, np.sort(np.fromiter(hashes, np.uint64)), allow_pickle=False)


def of_run(run: Path) -> set[int] | None:
    """None if the run has stored none."""
    return _read(run / TRAINED_PROMPTS)


def of_model(model: Any) -> set[int]:
    """For a model folder that this user has saved."""
    with suppress(OSError, RuntimeError, TypeError, ValueError):
        return _read(_copy_for(Path(model))) or set()
    return set()


def remember(model: Path, run: Path) -> None:
    """The hashes stay out of a model's folder, since they would let anyone test whether a prompt was trained on."""
    with suppress(OSError, RuntimeError):  # a batch job may have no home directory
        copy = _copy_for(model)
        copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.copyfile(run / TRAINED_PROMPTS, copy)


def _copy_for(model: Path) -> Path:
    """A model's note has its files' checksums, and so identifies it wherever it is moved."""
    return state_folder() / "trained_prompts" / f"{disk.checksum(model / MODEL_NOTE)}.npy"


def _read(path: Path) -> set[int] | None:
    with suppress(OSError, ValueError, EOFError, TypeError):
        return set(np.load(path, allow_pickle=False).tolist())
    return None
