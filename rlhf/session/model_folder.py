"""`model/`: writing it without losing what the user has put there, and telling whether it is still whole."""

import json
import logging
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rlhf.errors import brief
from rlhf.report import card
from rlhf.report.run import read
from rlhf.storage import disk
from rlhf.storage.run_files import MODEL_NOTE

log = logging.getLogger(__name__)

CARD = "README.md"
EDITABLE = (CARD, "generation_config.json", "adapter_config.json")  # any other file that differs is damaged
WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def write_model(path: Path, run: Path, iteration: int, connectors: str, write: Callable[[Path], None]) -> None:
    """`connectors` is their state, without which the model may not get the prompts that it was trained on."""
    note = {"iteration": iteration} | ({} if connectors == "{}" else {"connectors": connectors})
    with disk.atomically(path) as draft:
        draft.mkdir(parents=True)
        write(draft)
        try:
            card.write(read(run).until(iteration), draft)
        except Exception as error:  # the weights matter more
            log.warning(f"The model has no card ({brief(error)}).")
        disk.follow_umask(draft)
        files = {str(file.relative_to(draft)): disk.checksum(file) for file in _files(draft)}
        (draft / MODEL_NOTE).write_text(json.dumps(note | {"files": files}), encoding="utf-8")
        if path.is_dir():
            _carry_over(path, draft)


def damage(path: Path) -> str | None:
    """What is wrong with a saved model, if anything."""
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
    """What the user has added stays. What they have edited stays under another name."""
    checksums = _checksums(old)
    for file in _files(old):
        name = str(file.relative_to(old))
        if name == MODEL_NOTE or (WEIGHTS.fullmatch(name) and (checksums is None or name in checksums)):
            continue
        if checksums is None:  # the first release kept none, and only its card is likely to be edited
            is_ours = (new / name).exists() and name != CARD
        else:
            is_ours = file.is_file() and checksums.get(name) == disk.checksum(file)
        if not is_ours:
            place = new / name
            while place.exists():
                place = place.with_name(f"earlier-{place.name}")
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, place, follow_symlinks=False)
    for folder in (item for item in old.rglob("*") if item.is_dir() and not item.is_symlink()):
        (new / folder.relative_to(old)).mkdir(parents=True, exist_ok=True)


def _files(folder: Path) -> list[Path]:
    return sorted(item for item in folder.rglob("*") if item.is_file() or item.is_symlink())


def _checksums(path: Path) -> dict[str, str] | None:
    """Only of files inside it, since the folder may be someone else's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = dict(json.loads((path / MODEL_NOTE).read_bytes())["files"])
        return {name: own for name, own in listed.items() if (path / name).resolve().is_relative_to(path.resolve())}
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
