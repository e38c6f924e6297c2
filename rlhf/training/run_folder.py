"""The run folder. Nothing is written until there is a result to write, and then only by the main process."""

import json
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlhf.data.files import read_text
from rlhf.errors import UsageError, brief
from rlhf.report import card
from rlhf.report.run import read
from rlhf.run_files import LOGS, MODEL_NOTE, command_of, model_iteration, records
from rlhf.training import checkpoints, disk

log = logging.getLogger(__name__)

LOCK, DAMAGED = ".lock", "damaged-"
SECONDS_TO_APPEAR = 70  # NFS may remember for a minute that a file was not there


def fresh_output(parent: str = "runs") -> str:
    return f"{parent}/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def merit(line: Mapping[str, Any], command: str) -> float | None:
    """By which one evaluation is better than another."""
    found = line.get("eval/reward/mean" if command == "train" else "eval/loss")
    return found if found is None or command == "train" else -found


class RunFolder:
    def __init__(self, path: Path, settings: Mapping[str, Any], data_files: Mapping[str, str]) -> None:
        """`settings` go into config.yaml, and `data_files` (name → text) beside it."""
        self.path, self.settings, self.data_files = path, settings, data_files
        self.checkpoints, self.model, self.config = path / "checkpoints", path / "model", path / "config.yaml"
        self.damaged: list[Path] = []  # checkpoints to set aside
        self.last_evaluation: float = math.inf  # until `open`, later ones count as not logged
        self._lock = FileLock(path / LOCK, blocking=False, thread_local=False)
        self._found: list[Path] | None = None

    def stored_settings(self) -> dict[str, Any]:
        try:
            settings = yaml.safe_load(read_text(self.config, "run's settings"))
            if command_of(settings) != "train" or all(isinstance(entry["spec"], str) for entry in settings["reward"]):
                return settings
        except (yaml.YAMLError, KeyError, TypeError):
            pass
        raise UsageError(f"{self.config} is not a run's settings file. Choose another folder.")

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

    @property
    def is_open(self) -> bool:
        return self._lock.is_locked

    def open(self, last_iteration: int) -> None:
        """Take the folder, if we do not hold it, and drop what was logged after `last_iteration`."""
        if self.is_open:
            return
        with disk.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._acquire()
            if self._found != (checkpoints.saved(self.checkpoints) if self.config.exists() else None):
                self._lock.release()
                raise UsageError(f"Another run has written to '{self.path}' since this one began. Change output.")
            for folder in (self.path, self.checkpoints):
                disk.clear_leftovers(folder)
            while self.damaged:
                self._set_aside(self.damaged.pop())
        files = {self.config.name: yaml.safe_dump(dict(self.settings), sort_keys=False, allow_unicode=True)}
        files |= {**self.data_files, **{name: json_lines(self.read(name, last_iteration)) for name in LOGS}}
        for name, text in files.items():
            with disk.atomically(self.path / name) as draft:
                draft.write_text(text, encoding="utf-8")
        self.last_evaluation = math.inf

    def _set_aside(self, checkpoint: Path) -> None:
        place = checkpoint.with_name(DAMAGED + checkpoint.name)
        while place.exists():
            place = place.with_name(DAMAGED + place.name)
        checkpoint.rename(place)

    def close(self) -> None:
        if self.is_open:
            self._found = checkpoints.saved(self.checkpoints) if self.config.exists() else None
            self._lock.release()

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
        return model_iteration(self.model)

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with disk.writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(json_lines(records))

    def sync_logs(self) -> None:
        """Before a checkpoint, so that a power cut leaves no gap behind it."""
        for name in LOGS:
            with disk.writing(self.path / name):
                disk.sync(self.path / name)

    def read(self, name: str, last_iteration: float) -> list[dict[str, Any]]:
        kept = []
        for number, record in enumerate(records(self.path / name), 1):
            if record is None:
                raise UsageError(f"{self.path / name}, line {number}, is damaged. Remove that line.")
            of_evaluation = record["split"] == "eval" if "split" in record else "episodes" not in record
            if record["iteration"] <= min(last_iteration, self.last_evaluation if of_evaluation else math.inf):
                kept.append(record)
        return kept

    def merits(self, last_iteration: float) -> dict[int, float]:
        """By iteration, without the untrained model's."""
        command = command_of(self.settings or self.stored_settings())
        found = ((line["iteration"], merit(line, command)) for line in self.read("metrics.jsonl", last_iteration))
        return {iteration: value for iteration, value in found if iteration > 0 and value is not None}


def write_model(path: Path, run: Path, iteration: int, connectors: str, write: Callable[[Path], None]) -> None:
    """`connectors` is their state, without which the model may not get the prompts that it was trained on."""
    note = {"iteration": iteration} | ({} if connectors == "{}" else {"connectors": connectors})
    with disk.atomically(path) as draft:
        draft.mkdir(parents=True)
        write(draft)
        (draft / MODEL_NOTE).write_text(json.dumps(note), encoding="utf-8")
        try:
            card.write(read(run).until(iteration), draft)
        except Exception as error:  # the weights matter more
            log.warning(f"The model has no card ({brief(error)}).")


def json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, allow_nan=False, default=str) + "\n" for record in records)
