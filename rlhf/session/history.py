"""What a run keeps of the runs before it: their lineage, and hashes of the prompts that any of them trained on."""

import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.config.tree import dotted
from rlhf.reports.lineage import ancestry
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk
from rlhf.storage.own_runs import state_folder
from rlhf.storage.run_files import LINEAGE, MODEL_NOTE, TRAINED_PROMPTS
from rlhf.storage.run_settings import parent_run


def stored_hashes(run: Path) -> set[int] | None:
    """Those of the prompts that this run or an earlier stage has trained on, if it has stored them."""
    return _read(run / TRAINED_PROMPTS)


def exported_hashes(model: Any) -> set[int]:
    """The same, for a model folder that this user has exported."""
    with suppress(OSError, RuntimeError, TypeError, ValueError):
        return _read(_copy_for(Path(model))) or set()
    return set()


def remember_export(model: Path, run: Path) -> None:
    """The hashes stay out of a model's folder, since they would let anyone test whether a prompt was trained on."""
    with suppress(OSError, RuntimeError):  # a batch job may have no home directory
        copy = _copy_for(model)
        copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.copyfile(run / TRAINED_PROMPTS, copy)


def trained_before(settings: Mapping[str, Any]) -> set[int]:
    """The hashes that the earlier stages have stored. A run that is resumed has a copy, with its own."""
    runs = (Path(run) for run in (settings.get("output"), parent_run(settings)) if run)
    return next(filter(None, map(stored_hashes, runs)), None) or exported_hashes(settings["model"])


def _copy_for(model: Path) -> Path:
    """A model's note has its files' checksums, and so identifies it wherever it is moved."""
    return state_folder() / "trained_prompts" / f"{disk.checksum(model / MODEL_NOTE)}.npy"


def _read(path: Path) -> set[int] | None:
    with suppress(OSError, ValueError, EOFError, TypeError):
        return set(np.load(path, allow_pickle=False).tolist())
    return None


def write_history(folder: RunFolder, trained: Iterable[int]) -> None:
    lineage = ancestry(folder.path, dotted(folder.settings))
    if lineage.stages:
        disk.write_text(folder.path / LINEAGE, json.dumps(lineage.as_json(), indent=1))
    with disk.atomically(folder.path / TRAINED_PROMPTS) as draft, draft.open("wb") as file:
        np.save(file, np.sort(np.fromiter(trained, np.uint64)), allow_pickle=False)
