"""Passing the log on to the trackers. None of them can end a run, or hold it up."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rlhf.config import dotted
from rlhf.errors import brief
from rlhf.metrics.summary import Metrics
from rlhf.run_files import without_keywords
from rlhf.runtime.trackers import Sample, Tracker
from rlhf.training import disk
from rlhf.training.run_folder import RunFolder

log = logging.getLogger(__name__)

SECONDS_TO_FINISH = 60.0
MOST_FAILURES = 5  # in a row


class Sink:
    """One tracker, on a thread of its own. It starts with the first line, when the run folder exists."""

    def __init__(self, tracker: Tracker, folder: RunFolder) -> None:
        self.tracker, self.folder = tracker, folder
        self._lines: SimpleQueue[tuple[Metrics, Sequence[Sample]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failures, self._warned = 0, False

    def send(self, line: Metrics, samples: Sequence[Sample], first_new_iteration: int) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._pass_on, args=(self._lines, first_new_iteration), daemon=True)
            self._thread.start()
        self._lines.put((dict(line), samples))

    def close(self, seconds: float = SECONDS_TO_FINISH) -> None:
        if self._thread:
            self._lines.put(None)
            self._thread.join(seconds)
            if self._thread.is_alive():
                log.warning(f"{self.tracker.name} does not answer, and may lack figures. metrics.jsonl has them all.")
            self._thread, self._lines = None, SimpleQueue()

    def _pass_on(self, lines: SimpleQueue[tuple[Metrics, Sequence[Sample]] | None], first_iteration: int) -> None:
        tracker, started = self.tracker, False
        for line, samples in iter(lines.get, None):
            if self._failures >= MOST_FAILURES:
                continue
            if not started and (started := self._try(self._start, first_iteration)):
                self._try(tracker.configure, without_keywords(dotted(self.folder.settings)))
            if started:
                iteration = int(line.pop("iteration") or 0)
                self._try(tracker.log, {key: value for key, value in line.items() if value is not None}, iteration)
                if any(sample["split"] == "eval" for sample in samples):
                    self._try(tracker.log_samples, samples, iteration)
        if started:
            self._try(tracker.finish)

    def _start(self, first_iteration: int) -> None:
        note, earlier = Path(self.folder.path, f".{self.tracker.name}.json"), None
        with suppress(OSError, ValueError):
            earlier = json.loads(note.read_bytes())
        if (id := self.tracker.start(self.folder.path, earlier, first_iteration)) != earlier:
            with disk.atomically(note) as draft:
                draft.write_text(json.dumps(id), encoding="utf-8")

    def _try(self, work: Callable[..., Any], *arguments: Any) -> bool:
        try:
            work(*arguments)
        except (Exception, SystemExit) as error:
            self._failures += 1
            if not self._warned:
                log.warning(f"{self.tracker.name} failed with {brief(error)}. metrics.jsonl has all the figures.")
            if self._failures == MOST_FAILURES:
                log.warning(f"{self.tracker.name} has failed {MOST_FAILURES} times in a row, and gets no more.")
            self._warned = True
            return False
        self._failures = 0
        return True
