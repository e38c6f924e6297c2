"""The run folder. Only the main process touches it, and nothing is written until there is a result to write."""

import json
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlhf.config import dotted
from rlhf.data.files import read_text
from rlhf.errors import UsageError
from rlhf.training import checkpoints

MODEL_NOTE = "rlhf.json"
LOGS = ("metrics.jsonl", "samples.jsonl")
# These may change when a run is resumed.
FREE_SETTINGS = (
    "output",
    "resume",
    "progress",
    "iterations",
    "device",
    "precision",
    "cpu_threads",
    "micro_batch_tokens",
    "on_invalid_reward",
    "invalid_reward_patience",
    "trust_remote_code",
    "checkpoint.",
    "evaluation.every",
)
# A checkpoint knows these by their content, so they may move.
FINGERPRINTED = ("model", "prompts", "eval_prompts")


def fresh_output() -> str:
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    def __init__(self, path: Path, settings: Mapping[str, Any], data_files: Mapping[str, str]) -> None:
        """`settings` go into config.yaml, and `data_files` (name → text) beside it."""
        self.path, self.settings, self.data_files = path, settings, data_files
        self.checkpoints, self.model, self._config = path / "checkpoints", path / "model", path / "config.yaml"
        self._lock = FileLock(path / ".lock", blocking=False, thread_local=False)
        self._found: list[Path] | None = None

    def checkpoint_to_resume(self, resume: str) -> Path | None:
        """Refuses a folder in which this run would destroy anything."""
        found = checkpoints.saved(self.checkpoints)
        if self._config.is_file():
            self._check_existing_run(resume, found)
            self._found = found
        elif self.path.is_dir() and any(item.name != ".lock" for item in self.path.iterdir()):
            raise UsageError(f"The output folder '{self.path}' holds files, but no run. Choose an empty or new one.")
        parent = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise UsageError(f"Cannot write a run to '{self.path}': '{parent}' is no writable folder. Change output.")
        if resume == "must" and not found:
            raise UsageError(f"resume is 'must', but '{self.path}' has no checkpoint. Check output, or use 'auto'.")
        return found[-1] if found else None

    def _check_existing_run(self, resume: str, found: list[Path]) -> None:
        resumed_at = checkpoints.iteration_of(found[-1]) if found else 0
        if resume == "never" or (self.model.exists() and (self.model_iteration() or math.inf) > resumed_at):
            why = "resume is 'never'" if resume == "never" else "its model has no checkpoint to go on from"
            raise UsageError(f"'{self.path}' already holds a run, and {why}. Choose another output.")
        try:
            stored = _comparable(yaml.safe_load(read_text(self._config, "run's settings")))
        except (yaml.YAMLError, AttributeError, KeyError, TypeError):
            raise UsageError(f"{self._config} is not a run's settings file. Choose another output.") from None
        free = FREE_SETTINGS + FINGERPRINTED if found else FREE_SETTINGS
        changes = [
            f"{name} was {stored.get(name)!r} and is now {value!r}"
            for name, value in _comparable(self.settings).items()
            if not name.startswith(free) and stored.get(name) != value
        ]
        for name, text in self.data_files.items() if not found else ():
            if (self.path / name).exists() and read_text(self.path / name, "run's data") != text:
                changes.append(f"the rows of {name} differ")
        if changes:
            raise UsageError(
                f"'{self.path}' holds a run with other settings: {'; '.join(changes[:3])}. "
                "Choose another output, or resume with the same settings."
            )
        self._acquire()
        self.close()

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"Another run is writing to '{self.path}'. Choose another output, or end it.") from None

    def open(self, last_iteration: int) -> None:
        """Take the folder, if we do not hold it, and drop what was logged after `last_iteration`."""
        if self._lock.is_locked:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._acquire()
        if self._found != (checkpoints.saved(self.checkpoints) if self._config.exists() else None):
            self._lock.release()
            raise UsageError(f"Another run has written to '{self.path}' since this one began. Choose another output.")
        _write(self._config, yaml.safe_dump(dict(self.settings), sort_keys=False, allow_unicode=True))
        for name, text in self.data_files.items():
            _write(self.path / name, text)
        for name in LOGS:
            _write(self.path / name, _lines(self.read(name, last_iteration)))

    def close(self) -> None:
        if self._lock.is_locked:
            self._found = checkpoints.saved(self.checkpoints)
            self._lock.release()

    def save_model(self, iteration: int, write: Callable[[Path], None]) -> None:
        self.open(iteration)
        with checkpoints.atomic_folder(self.model) as partial:
            write(partial)
            (partial / MODEL_NOTE).write_text(json.dumps({"iteration": iteration}), encoding="utf-8")

    def model_iteration(self) -> int | None:
        """After how many iterations `model/` was saved."""
        note = self.model / MODEL_NOTE
        return json.loads(note.read_bytes())["iteration"] if note.exists() else None

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(_lines(records))

    def read(self, name: str, last_iteration: int) -> list[dict[str, Any]]:
        """A last line without its newline was cut off by a crash, and is left out."""
        path = self.path / name
        records = map(json.loads, path.read_bytes().split(b"\n")[:-1]) if path.exists() else ()
        return [record for record in records if record["iteration"] <= last_iteration]


def _comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, and with each reward's keys apart, so that a message can name the one that differs."""
    flat = dotted(settings)
    entries = flat.pop("reward")
    flat["the number of rewards"] = len(entries)
    for index, entry in enumerate(entries):
        flat |= {f"reward[{index}].{key}": value for key, value in entry.items() if key != "timeout"}
    return flat


def _lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, allow_nan=False, default=str) + "\n" for record in records)


def _write(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
