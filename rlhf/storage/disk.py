"""Atomic writes, which survive a kill or a power cut: each goes to a hidden draft, which is then renamed."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhf.errors import TrainingError, brief

MUST_BE_SHARED = "Put output on a file system that all the machines share."
# Only what a run itself writes, since a user's `.env.old` may lie beside it.
WRITTEN_BY_A_RUN = (
    r"model|config\.yaml|report\.html|chat_template\.jinja|fingerprints\.json|\.\w+\.json"
    r"|lineage\.json|trained_prompts\.npy|(iteration|snapshot)-[\w-]+|[\w.-]+\.jsonl"
)
LEFTOVER = re.compile(rf"\.+({WRITTEN_BY_A_RUN})(\.partial|\.old)+")
CHECKPOINT_FILE = re.compile(r"state\.json|checksums\.json|tensors-\d+\.safetensors")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a TrainingError that says how to recover."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers have errors of their own, which quote the system's.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        raise TrainingError(
            f"Cannot write {path}{': the disk is full' if full else ''} ({brief(error)}). What was saved before is "
            f"intact. {'Make room' if full else 'Fix that'}, and run the same command again."
        ) from error


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def is_leftover(path: Path) -> bool:
    return bool(LEFTOVER.fullmatch(path.name))


def discard_draft(path: Path) -> None:
    _delete(draft_of(path))


def clear_leftovers(folder: Path) -> None:
    """Deletes the drafts and half-deleted files that a kill has left in this folder."""
    replaced = folder / ".model.old"
    if replaced.is_dir() and not (folder / "model").exists():  # a kill came between two renames
        replaced.rename(folder / "model")
    for path in filter(is_leftover, folder.glob(".*")):
        _delete(path)


def follow_umask(folder: Path) -> None:
    """Gives the files of a new folder the umask's permissions. safetensors makes its files owner-only."""
    for file in folder.rglob("*"):
        if file.is_file():
            with suppress(PermissionError):  # some network file systems have no modes
                file.chmod(folder.stat().st_mode & 0o666)


def checksum(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def sync(path: Path) -> None:
    if path.is_symlink() or (path.is_dir() and os.name == "nt"):  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Syncs the draft of `path` to disk, and renames it to `path`."""
    draft = draft_of(path)
    old = path.with_name(f".{path.name}.old")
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


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_bytes(text.encode())


def unused_path(path: Path, prefix: str) -> Path:
    """Prefixes the name as often as it takes to make a path that does not exist."""
    while path.exists():
        path = path.with_name(prefix + path.name)
    return path


def remove_checkpoint(folder: Path) -> None:
    """Renames it before deleting it, so that a half-deleted checkpoint is never taken for a complete one."""
    for item in folder.iterdir():
        if not CHECKPOINT_FILE.fullmatch(item.name):  # the user has put it there
            kept = folder.with_name(f"kept-from-{folder.name}")
            kept.mkdir(exist_ok=True)
            item.replace(kept / item.name)
    hidden = folder.with_name(f".{folder.name}.old")
    _delete(hidden)
    _delete(folder.rename(hidden))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
