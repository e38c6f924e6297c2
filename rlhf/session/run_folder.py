"""Owns the run folder: its lock, its logs and its config.yaml. Only rank 0 writes, and not before the first result."""

import json
import logging
import math
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout

from rlhf.errors import TrainingError, UsageError
from rlhf.redaction import without_known_secrets
from rlhf.session import model_folder
from rlhf.storage import disk, own_runs
from rlhf.storage.positions import Position, list_checkpoints
from rlhf.storage.run_files import CONFIG, LOGS, model_iteration, records
from rlhf.storage.run_settings import has_intact_config, read_settings

log = logging.getLogger(__name__)

LOCK = ".lock"
DAMAGED = "damaged-"  # the prefix of a file or checkpoint that has been set aside
SECONDS_TO_APPEAR = 70  # NFS may cache a file's absence for a minute

LogMark = tuple[int, int]  # how many bytes a log has, and their CRC-32


def fresh_output(parent: str = "runs") -> str:
    return f"{parent}/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@dataclass
class RunFolder:
    path: Path
    settings: Mapping[str, Any]  # what config.yaml holds
    data_files: Mapping[str, str]  # the text of each file that is stored beside it, by name

    def __post_init__(self) -> None:
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.config = self.path / CONFIG
        self.damaged: list[Path] = []  # damaged checkpoints, which `open` sets aside
        self.last_evaluation: float = math.inf  # logged evaluations after this one are ignored, and `open` drops them
        self.log_marks: dict[str, LogMark] = {}  # of what has been logged so far
        self.on_close: list[Callable[[], None]] = []
        self._damaged_logs: list[str] = []
        self._lock = FileLock(self.path / LOCK, blocking=False, thread_local=False)
        self._lock_file: os.stat_result | None = None
        self._expected: list[Path] | None = None  # the checkpoints that `open` must find. None: no run at all

    def stored_settings(self) -> dict[str, Any]:
        return read_settings(self.path)

    def expect(self, checkpoints: list[Path]) -> None:
        """Notes that the folder holds a run with these checkpoints, which `open` verifies. Refuses a locked folder."""
        self._expected = checkpoints
        self._acquire()
        self._lock.release()

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"Another run is writing to '{self.path}'. Choose another output, or end it.") from None
        self._lock_file = (self.path / LOCK).stat()

    @property
    def is_open(self) -> bool:
        """Whether we hold the folder that is now at `path`. The one that we opened may have been moved or deleted."""
        if self._lock.is_locked and self._lock_file:
            with suppress(OSError):
                return os.path.samestat(self._lock_file, (self.path / LOCK).stat())
        return False

    def open(self, last_iteration: int) -> None:
        """Locks the folder and repairs it, unless we hold it already. Drops what was logged after `last_iteration`."""
        if self.is_open:
            return
        if self._lock.is_locked:
            raise TrainingError(
                f"'{self.path}' has been moved, deleted or replaced during the run, so nothing more is written there. "
                "To go on from its last checkpoint, give its new place as output."
            )
        with disk.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._acquire()
            if self._expected != self._current_checkpoints():
                self._lock.release()
                raise UsageError(f"Another run has written to '{self.path}' since this one began. Change output.")
            disk.clear_leftovers(self.path)
            disk.clear_leftovers(self.checkpoints)
            self._set_damaged_aside()
        config = yaml.safe_dump(dict(self.settings), sort_keys=False, allow_unicode=True)
        logs = {name: json_lines(self.read(name, last_iteration)) for name in LOGS}
        for name, text in {CONFIG: config, **self.data_files, **logs}.items():
            disk.write_text(self.path / name, text)
        self.log_marks = {name: _extended((0, 0), text.encode()) for name, text in logs.items()}
        self._damaged_logs = []
        self.last_evaluation = math.inf
        own_runs.remember(self.path, self.settings)

    def _set_damaged_aside(self) -> None:
        """Keeps whatever `open` would otherwise overwrite. The user may have edited a data file, or reused its name."""
        while self.damaged:
            checkpoint = self.damaged.pop()
            checkpoint.rename(disk.unused_path(checkpoint, DAMAGED))
        logs = [name for name in LOGS if name in self._damaged_logs or None in records(self.path / name)]
        for name in logs + self.changed_data_files():
            file = self.path / name
            if file.is_file():
                shutil.copy(file, disk.unused_path(file, DAMAGED))

    def changed_data_files(self) -> list[str]:
        """Returns the names of the data files that are missing from the folder, or differ from this run's."""
        return [name for name, text in self.data_files.items() if _content(self.path / name) != text.encode()]

    def _current_checkpoints(self) -> list[Path] | None:
        checkpoints = list_checkpoints(self.checkpoints)
        return checkpoints if checkpoints or self.config.exists() else None

    def close(self) -> None:
        for call in self.on_close:
            call()
        if self._lock.is_locked:
            # If the folder is no longer ours, expect what can never be there, so that `open` refuses it.
            self._expected = self._current_checkpoints() if self.is_open else [self.path]
            self._lock.release()

    def damage(self) -> list[str]:
        """On a resume, returns a warning for each file that is not as the checkpoint left it."""
        self._damaged_logs = [name for name, mark in self.log_marks.items() if not _starts_with(self.path / name, mark)]
        notices = [
            f"{self.path / name} has been cut short or altered, so some of the run's history is lost. Its training is "
            f"not affected. What was left is kept as {DAMAGED}{name}."
            for name in self._damaged_logs
        ]
        if self.log_marks:  # the first release's checkpoints have none, and its runs lack some of these files
            changed = self.changed_data_files()
            if not has_intact_config(self.path):
                changed.append(CONFIG)
            notices += [f"{self.path / name} was missing or damaged, and is written again." for name in changed]
        return notices

    def wait_until_visible(self) -> None:
        """Waits until this machine sees the folder that rank 0 has opened."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while not self.config.exists():
            if time.monotonic() > deadline:
                raise UsageError(f"'{self.path}' is not visible from every machine. {disk.MUST_BE_SHARED}")
            time.sleep(0.5)

    def model_iteration(self) -> int | None:
        """Returns the iteration of the saved model. A damaged model gives None, so that it is saved again."""
        if self.model.exists() and (damage := model_folder.damage(self.model)):
            log.warning(f"{self.model} is damaged ({damage}), and is saved again.")
            return None
        return model_iteration(self.model)

    def model_age(self) -> Literal["older", "same", "newer"]:
        """How the saved model compares with the last checkpoint. One without an iteration counts as the same.

        It is older if the run was lengthened and has stopped short, and newer if the run went on without checkpoints.
        """
        checkpoints = list_checkpoints(self.checkpoints)
        if not checkpoints:
            return "newer"
        last = Position.of(checkpoints[-1])
        saved = model_iteration(self.model)
        if saved is None or (saved == last.iteration and not last.steps):
            return "same"
        return "newer" if saved > last.iteration else "older"

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        data = json_lines(records).encode()
        with disk.writing(self.path / name), (self.path / name).open("ab") as file:
            file.write(data)
        self.log_marks[name] = _extended(self.log_marks[name], data)

    def sync_logs(self, iteration: int) -> None:
        """Flushes the logs before this iteration's checkpoint, so that a power cut cannot leave them behind it."""
        self.open(iteration)
        for name in LOGS:
            with disk.writing(self.path / name):
                disk.sync(self.path / name)

    def read(self, name: str, last_iteration: float) -> list[dict[str, Any]]:
        """Returns a log's records up to this iteration, without any damaged line."""
        kept = []
        for record in filter(None, records(self.path / name)):
            is_evaluation = record["split"] == "eval" if "split" in record else "time/iteration" not in record
            limit = min(last_iteration, self.last_evaluation) if is_evaluation else last_iteration
            if record["iteration"] <= limit:
                kept.append(record)
        return kept


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _extended(mark: LogMark, data: bytes) -> LogMark:
    """Returns a log's mark after this data has been appended to it."""
    return mark[0] + len(data), zlib.crc32(data, mark[1])


def _starts_with(path: Path, mark: LogMark) -> bool:
    """Whether the log still begins with the bytes that it had at this mark."""
    return _extended((0, 0), (_content(path) or b"")[: mark[0]]) == tuple(mark)


def json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    """Serialises records without any known secret, since a tool's reply may quote its API key."""
    clean = without_known_secrets(list(records))
    return "".join(json.dumps(record, allow_nan=False, default=str) + "\n" for record in clean)
