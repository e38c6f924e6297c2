"""Forwards the logs to trackers such as W&B, on background threads, so that no tracker can end or stall a run."""

import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rlhf.config.tree import dotted
from rlhf.errors import brief
from rlhf.metrics.summary import Metrics
from rlhf.runtime.trackers import Sample, Status, Tracker
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk
from rlhf.storage.run_files import records, without_kwargs
from rlhf.utils.yaml_files import read_yaml

log = logging.getLogger(__name__)

CLOSE_TIMEOUT = 60.0  # seconds
MOST_FAILURES = 5  # in a row, after which a tracker is dropped

Lines = SimpleQueue[tuple[Metrics, Sequence[Sample]] | None]  # None ends the queue


class BackgroundTracker:
    """One tracker, on a thread of its own. It starts with the first line, when the run folder exists."""

    def __init__(self, tracker: Tracker, folder: RunFolder) -> None:
        self.tracker = tracker
        self.folder = folder
        self._status: Status = "FINISHED"
        self._lines: Lines = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failures = 0
        self._warned = False
        self._id_file = folder.path / f".{tracker.name}.json"
        self._run_id = self._stored_run_id()

    def send(self, line: Metrics, samples: Sequence[Sample], first_new_iteration: int) -> None:
        self._ensure_thread(first_new_iteration)
        self._lines.put((dict(line), samples))

    def close(self, status: Status) -> None:
        self._status = status
        if self._run_id and self.folder.is_open:  # a resumed run may fail, or finish, without logging another line
            self._ensure_thread(None)
        if self._thread:
            self._lines.put(None)
            self._thread.join(CLOSE_TIMEOUT)
            if self._thread.is_alive():
                log.warning(f"{self.tracker.name} does not answer, and may lack metrics. metrics.jsonl has them all.")
            self._thread = None
            self._lines = SimpleQueue()

    def _ensure_thread(self, first_iteration: int | None) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._forward, args=(self._lines, first_iteration), daemon=True)
            self._thread.start()

    def _forward(self, lines: Lines, first_iteration: int | None) -> None:
        """The thread's loop. If the tracker fails to start, each later line tries again."""
        started = self._try(self._start, first_iteration)
        for line, samples in iter(lines.get, None):
            if self._failures >= MOST_FAILURES:
                continue
            started = started or self._try(self._start, int(line["iteration"] or 0))
            if started:
                self._log(line, samples)
        if started:
            self._try(self.tracker.finish, self._status)

    def _log(self, line: Metrics, samples: Sequence[Sample] = ()) -> None:
        iteration = int(line.pop("iteration") or 0)
        self._try(self.tracker.log, {key: value for key, value in line.items() if value is not None}, iteration)
        if any(sample["split"] == "eval" for sample in samples):
            self._try(self.tracker.log_samples, samples, iteration)

    def _start(self, first_iteration: int | None) -> None:
        earlier_id = self._run_id
        self._run_id = self.tracker.start(self.folder.path, earlier_id, first_iteration)
        if self._run_id:
            note = {"id": self._run_id, "folder": _location_digest(self.folder.path)}
            self._try(disk.write_text, self._id_file, json.dumps(note))
        self._try(self.tracker.configure, without_kwargs(dotted(self.folder.settings)))
        if self._run_id != earlier_id:  # the tracker has begun a new run, so send it the lines from before the resume
            for line in filter(None, records(self.folder.path / "metrics.jsonl")):
                is_earlier = first_iteration is None or line["iteration"] < first_iteration
                if is_earlier and self._failures < MOST_FAILURES:
                    self._log(line)

    def _stored_run_id(self) -> str | None:
        """Returns the tracker's id for this run. A moved or copied folder has none, so it leaves the original alone."""
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            note = json.loads(self._id_file.read_bytes())
            if isinstance(note, str):  # an older note is the id alone, and the settings say where it was written
                note = {"id": note, "folder": _location_digest(Path(read_yaml(self.folder.config)["output"]))}
            is_same_run = self.tracker.stores_in_run_folder or note["folder"] == _location_digest(self.folder.path)
            if is_same_run and re.fullmatch(r"[\w-][\w.-]*", note["id"]):  # the id becomes part of paths and URLs
                return note["id"]
        return None

    def _try(self, work: Callable[..., Any], *arguments: Any) -> bool:
        """Calls the tracker, and returns whether that worked. Only the first failure, and giving up, are logged."""
        try:
            work(*arguments)
        except (Exception, SystemExit) as error:
            self._failures += 1
            if not self._warned:
                log.warning(f"{self.tracker.name} failed with {brief(error)}. All metrics are still in metrics.jsonl.")
            if self._failures == MOST_FAILURES:
                log.warning(f"{self.tracker.name} has failed {MOST_FAILURES} times in a row, and gets no more.")
            self._warned = True
            return False
        self._failures = 0
        return True


def _location_digest(folder: Path) -> str:
    """Digests the folder's path, so that a folder that is shared does not reveal where it was."""
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
