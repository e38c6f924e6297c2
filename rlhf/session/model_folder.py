"""Writes a run's `model/` without losing the files that the user has put there, and checks it for damage."""

import json
import logging
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rlhf.errors import brief
from rlhf.reports import card
from rlhf.reports.lineage import lineage_of
from rlhf.reports.run import read
from rlhf.storage import disk, prompt_hashes
from rlhf.storage.run_files import MODEL_NOTE

log = logging.getLogger(__name__)

CARD = "README.md"
EDITABLE = (CARD, "generation_config.json", "adapter_config.json")  # any other file that differs is damaged
WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def write_model(path: Path, run: Path, iteration: int, connectors: str, write: Callable[[Path], None]) -> None:
    """Writes the model folder atomically: the weights through `write`, a model card, and a note with checksums.

    `connectors` is the connectors' state, without which the model may not get the prompts that it was trained on.
    """
    note: dict[str, object] = {"iteration": iteration}
    if connectors != "{}":
        note["connectors"] = connectors
    with disk.atomically(path) as draft:
        draft.mkdir(parents=True)
        write(draft)
        try:
            stored = read(run).until(iteration)
            lineage = lineage_of(stored)
            note["lineage"] = lineage.as_json()
            card.write(stored, lineage, draft)
        except Exception as error:  # the weights matter more
            log.warning(f"The model has no card ({brief(error)}).")
        disk.follow_umask(draft)
        note["files"] = {str(file.relative_to(draft)): disk.checksum(file) for file in _files(draft)}
        (draft / MODEL_NOTE).write_text(json.dumps(note), encoding="utf-8")
        if path.is_dir():
            _carry_over(path, draft)
    prompt_hashes.remember(path, run)


def damage(path: Path) -> str | None:
    """Says what is wrong with a saved model, or returns None if it is intact."""
    if not (path / MODEL_NOTE).is_file():
        return f"{MODEL_NOTE} is missing"
    if (checksums := _checksums(path)) is None:
        return next((f"{file.name} cannot be read" for file in _files(path) if not _can_be_read(file)), None)
    for name, checksum in checksums.items():
        file = path / name
        if not file.is_file():
            if name != CARD:
                return f"{name} is missing"
        elif not (_can_be_read(file) if name in EDITABLE else disk.checksum(file) == checksum):
            return f"{name} has been cut short or altered"
    return None


def _carry_over(old: Path, new: Path) -> None:
    """Copies what the user has added to the old folder. A file that they have edited gets the prefix `earlier-`."""
    checksums = _checksums(old)
    for file in _files(old):
        name = str(file.relative_to(old))
        if name == MODEL_NOTE or (WEIGHTS.fullmatch(name) and (checksums is None or name in checksums)):
            continue
        if checksums is None:  # the first release stored no checksums, and only its card is likely to be edited
            is_ours = (new / name).exists() and name != CARD
        else:
            is_ours = file.is_file() and checksums.get(name) == disk.checksum(file)
        if not is_ours:
            target = disk.unused_path(new / name, "earlier-")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, target, follow_symlinks=False)
    for item in old.rglob("*"):
        if item.is_dir() and not item.is_symlink():  # empty folders too
            (new / item.relative_to(old)).mkdir(parents=True, exist_ok=True)


def _files(folder: Path) -> list[Path]:
    return sorted(item for item in folder.rglob("*") if item.is_file() or item.is_symlink())


def _checksums(path: Path) -> dict[str, str] | None:
    """Returns the note's checksums, if it has any. Paths that lead outside are dropped: the note may be anyone's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        root = path.resolve()
        listed = dict(json.loads((path / MODEL_NOTE).read_bytes())["files"])
        return {name: digest for name, digest in listed.items() if (path / name).resolve().is_relative_to(root)}
    return None


def _can_be_read(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.name.endswith(("config.json", "tokenizer.json", MODEL_NOTE)):
            json.loads(file.read_bytes())
    except (OSError, ValueError, SafetensorError):
        return False
    return True
