"""Writes that survive a kill or a power cut at any moment: each is made under a hidden name, and then renamed."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhf.errors import TrainingError, brief

MUST_BE_SHARED = "Put output on a file system that all the machines share."
LEFTOVERS = (".partial", ".old")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers have errors of their own, which quote the system's.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        raise TrainingError(
            f"Cannot write {path}{': the disk is full' if full else ''} ({brief(error)}). What was saved before is "
            f"intact. {'Make room' if full else 'Mend that'}, and run the same command again."
        ) from error


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def is_leftover(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(LEFTOVERS)


def discard_draft(path: Path) -> None:
    _delete(draft_of(path))


def clear_leftovers(folder: Path) -> None:
    for path in filter(is_leftover, folder.glob(".*")):
        _delete(path)


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """The draft takes the place of `path`."""
    draft, old = draft_of(path), path.with_name(f".{path.name}.old")
    for item in (*draft.rglob("*"), draft):
        sync(item)
    if path.is_dir():
        _delete(old)
        path.rename(old)
    draft.replace(path)
    sync(path.parent)
    _delete(old)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or folder, which then takes the place of `path`."""
    discard_draft(path)
    try:
        with writing(path):
            yield draft_of(path)
            publish(path)
    finally:
        discard_draft(path)


def remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder never passes for a whole one."""
    doomed = folder.with_name(f".{folder.name}.old")
    _delete(doomed)
    _delete(folder.rename(doomed))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
