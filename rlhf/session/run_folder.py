"""The run folder. Nothing is written until there is a result to write, and then only by the main process."""

import json
import logging
import math
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlhf.errors import TrainingError, UsageError
from rlhf.redaction import without_known_secrets
from rlhf.session import model_folder
from rlhf.session.model_folder import write_model
from rlhf.storage import checkpoint_format, disk, own_runs
from rlhf.storage.run_files import CONFIG, LOGS, model_iteration, records
from rlhf.storage.run_settings import checkpoint_settings, is_whole, read_settings
from rlhf.utils.yaml_files import read_yaml

log = logging.getLogger(__name__)

LOCK, DAMAGED = ".lock", "damaged-"
SECONDS_TO_APPEAR = 70  # NFS may remember for a minute that a file was not there

LogMark = tuple[int, int]  # how many bytes a log has, and their CRC-32


def fresh_output(parent: str = "runs") -> str:
    return f"{parent}/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    def __init__(self, path: Path, settings: Mapping[str, Any], data_files: Mapping[str, str]) -> None:
        """`settings` go into config.yaml, and `data_files` (name → text) beside it."""
        self.path, self.settings, self.data_files = path, settings, data_files
        self.checkpoints, self.model, self.config = path / "checkpoints", path / "model", path / CONFIG
        self.damaged: list[Path] = []  # checkpoints to set aside
        self.last_evaluation: float = math.inf  # until `open`, later ones count as not logged
        self.log_marks: dict[str, LogMark] = {}  # of what has been logged so far
        self.on_close: list[Callable[[], None]] = []
        self._damaged_logs: list[str] = []
        self._lock = FileLock(path / LOCK, blocking=False, thread_local=False)
        self._lock_file: os.stat_result | None = None
        self._found: list[Path] | None = None

    def stored_settings(self) -> dict[str, Any]:
        return read_settings(self.path)

    def expect(self, found: list[Path]) -> None:
        """The folder holds an earlier run with these checkpoints. No other may write to it until `open`."""
        self._found = found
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
        if not self._lock.is_locked or self._lock_file is None:
            return False
        try:
            return os.path.samestat(self._lock_file, (self.path / LOCK).stat())
        except OSError:
            return False

    def open(self, last_iteration: int) -> None:
        """Take the folder, if we do not hold it, and drop what was logged after `last_iteration`."""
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
            if self._found != self._what_is_there():
                self._lock.release()
                raise UsageError(f"Another run has written to '{self.path}' since this one began. Change output.")
            for folder in (self.path, self.checkpoints):
                disk.clear_leftovers(folder)
            while self.damaged:
                checkpoint = self.damaged.pop()
                checkpoint.rename(_place_aside(checkpoint))
            for name in (name for name in LOGS if (self.path / name).exists()):
                if name in self._damaged_logs or None in records(self.path / name):
                    shutil.copy(self.path / name, _place_aside(self.path / name))
            for name, text in self.data_files.items():  # the user may have edited one, or given that name to their own
                if _content(self.path / name) not in (None, text.encode()):
                    shutil.copy(self.path / name, _place_aside(self.path / name))
        logs = {name: json_lines(self.read(name, last_iteration)) for name in LOGS}
        for name, text in (self._own_files() | logs).items():
            with disk.atomically(self.path / name) as draft:
                draft.write_bytes(text.encode())
        self.log_marks = {name: _extended((0, 0), text) for name, text in logs.items()}
        self._damaged_logs, self.last_evaluation = [], math.inf
        own_runs.remember(self.path, self.settings)

    def _own_files(self) -> dict[str, str]:
        """Those that follow from the settings."""
        return {CONFIG: yaml.safe_dump(dict(self.settings), sort_keys=False, allow_unicode=True), **self.data_files}

    def _what_is_there(self) -> list[Path] | None:
        found = checkpoint_format.saved(self.checkpoints)
        return found if found or self.config.exists() else None

    def close(self) -> None:
        for call in self.on_close:
            call()
        if self._lock.is_locked:
            # A folder that is no longer ours can then never be opened again.
            self._found = self._what_is_there() if self.is_open else [self.path]
            self._lock.release()

    def damage(self, log_marks: Mapping[str, LogMark]) -> list[str]:
        """Of a run that is resumed: a sentence for each file that is not as its checkpoint left it."""
        self._damaged_logs = [name for name, mark in log_marks.items() if not _begins_so(self.path / name, mark)]
        notices = [
            f"{self.path / name} has been cut short or altered, so some of the run's history is lost. Its training is "
            f"not affected. What was left is kept as {DAMAGED}{name}."
            for name in self._damaged_logs
        ]
        if log_marks:  # the first release's checkpoints have none, and its runs lack some of these files
            changed = [name for name, text in self.data_files.items() if _content(self.path / name) != text.encode()]
            changed += [CONFIG] * (not self._has_its_settings())
            notices += [f"{self.path / name} was missing or damaged, and is written again." for name in changed]
        return notices

    def _has_its_settings(self) -> bool:
        try:
            return is_whole(read_yaml(self.config), checkpoint_settings(self.path) or {})
        except UsageError:
            return False

    def wait_until_seen(self) -> None:
        """On another machine, once the main process has opened the folder."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while not self.config.exists():
            if time.monotonic() > deadline:
                raise UsageError(f"'{self.path}' is not to be seen from every machine. {disk.MUST_BE_SHARED}")
            time.sleep(0.5)

    def save_model(self, iteration: int, connectors: str, write: Callable[[Path], None]) -> None:
        self.open(iteration)
        write_model(self.model, self.path, iteration, connectors, write)

    def model_iteration(self) -> int | None:
        """None also for a damaged model, which is then saved again."""
        if self.model.exists() and (damage := model_folder.damage(self.model)):
            log.warning(f"{self.model} is damaged ({damage}), and is saved again.")
            return None
        return model_iteration(self.model)

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        text = json_lines(records)
        with disk.writing(self.path / name), (self.path / name).open("ab") as file:
            file.write(text.encode())
        self.log_marks[name] = _extended(self.log_marks[name], text)

    def sync_logs(self) -> None:
        """Before a checkpoint, so that a power cut leaves no gap behind it."""
        for name in LOGS:
            with disk.writing(self.path / name):
                disk.sync(self.path / name)

    def read(self, name: str, last_iteration: float) -> list[dict[str, Any]]:
        """Without any damaged line."""
        kept = []
        for record in filter(None, records(self.path / name)):
            of_evaluation = record["split"] == "eval" if "split" in record else "time/iteration" not in record
            if record["iteration"] <= min(last_iteration, self.last_evaluation if of_evaluation else math.inf):
                kept.append(record)
        return kept


def _place_aside(path: Path) -> Path:
    place = path.with_name(DAMAGED + path.name)
    while place.exists():
        place = place.with_name(DAMAGED + place.name)
    return place


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _extended(mark: LogMark, text: str) -> LogMark:
    return mark[0] + len(text.encode()), zlib.crc32(text.encode(), mark[1])


def _begins_so(path: Path, mark: LogMark) -> bool:
    beginning = (_content(path) or b"")[: mark[0]]
    return (len(beginning), zlib.crc32(beginning)) == tuple(mark)


def json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    """A tool's reply may quote the key with which it was asked."""
    clean = without_known_secrets(list(records))
    return "".join(json.dumps(record, allow_nan=False, default=str) + "\n" for record in clean)
