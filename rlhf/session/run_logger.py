"""Collects each iteration's metrics and samples, and writes them to the run folder's logs and to the trackers."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from rlhf.metrics.console import transcript
from rlhf.metrics.summary import Metrics, without_nan
from rlhf.runtime.processes import Runtime
from rlhf.runtime.trackers import Status, Tracker
from rlhf.session.health import HealthMonitor
from rlhf.session.report_writer import ReportWriter
from rlhf.session.run_folder import RunFolder
from rlhf.session.samples import Sample
from rlhf.session.tracking import BackgroundTracker
from rlhf.storage.migrations import State

log = logging.getLogger(__name__)

SHOWN = 4  # how many prompts a summary shows with their completions


class Record(NamedTuple):
    """What a stage adds to the logs."""

    metrics: Metrics
    samples: Sequence[Sample] = ()


class RunLogger:
    """Writes one line of metrics.jsonl for each iteration. Writing and reading are collective."""

    def __init__(self, folder: RunFolder, health: HealthMonitor, trackers: Sequence[Tracker], runtime: Runtime) -> None:
        self.folder = folder
        self.health = health
        self.runtime = runtime
        self.trackers = [BackgroundTracker(tracker, folder) for tracker in trackers]
        self.last_written = -1
        self.metrics: Metrics = {}  # of the iteration in progress
        self._samples: list[Sample] = []
        self._report = ReportWriter(folder.path)
        self._needs_repair = False  # a resume has found damaged files, which opening the folder rewrites

    def add(self, record: Record) -> None:
        self.metrics |= record.metrics
        self._samples += record.samples

    def write_iteration(self, iteration: int, metrics: Metrics) -> Metrics:
        """Write these metrics, which replace those that were added, and the samples. Returns the line."""
        line = self.write(iteration, metrics, self._samples)
        self.metrics = {}
        self._samples = []
        return line

    def write(self, iteration: int, metrics: Metrics, samples: Sequence[Sample]) -> Metrics:
        stamp = {"iteration": iteration}
        line = without_nan(stamp | metrics)
        split = {"split": "train" if "time/iteration" in line else "eval"}

        def append() -> None:
            self.folder.open(self.last_written)
            self.folder.append("samples.jsonl", (stamp | sample for sample in samples))
            self.folder.append("warnings.jsonl", (stamp | split | {"text": text} for text in self.health.unwritten))
            self.folder.append("metrics.jsonl", [line])
            for tracker in self.trackers:
                readable = [sample | {"completion": transcript(sample)} for sample in samples]
                tracker.send(line, readable, self.last_written + 1)
            self._report.refresh()

        self.runtime.on_main(append)
        if self.last_written < 0:
            if not self.runtime.on_one_machine:
                self.runtime.gather(self.folder.wait_until_visible)
            log.info(f"Run folder: {self.folder.path} ({self.runtime})")
        self.last_written = max(self.last_written, iteration)
        self.health.unwritten = []
        return line

    @contextmanager
    def running(self, has_finished: Callable[[], bool]) -> Iterator[None]:
        """Wrap the training loop in this. It tells the trackers how the run ended, and closes the folder."""
        status: Status = "FINISHED"
        try:
            yield
        except Exception:
            status = "FAILED"
            raise
        except BaseException:  # a signal, or a `break` in the user's loop, which may come after the last iteration
            status = "FINISHED" if has_finished() else "KILLED"
            raise
        finally:
            self._close(status)

    def _close(self, status: Status) -> None:
        with closing(self.folder):
            if self._needs_repair and sys.exception() is None:  # resuming a finished run has not opened the folder
                self.folder.open(self.last_written)
            self._needs_repair = False
            if self.folder.is_open:
                self._report.write("stopped")
            for tracker in self.trackers:
                tracker.close(status)

    def state_dict(self) -> State:
        # Stored as text, since a key of a user's message could clash with the checkpoint format's own.
        samples = json.dumps(self._samples, default=str)
        return {"metrics": without_nan(self.metrics), "samples": samples, "log_marks": self.folder.log_marks}

    def load_state_dict(self, state: State) -> None:
        self.metrics = state["metrics"]
        self._samples = json.loads(state["samples"])
        self.folder.log_marks = state["log_marks"]
        for notice in self.folder.damage() if self.runtime.is_main else ():
            log.warning(notice)
            self._needs_repair = True

    def read(self, name: str) -> list[dict[str, Any]]:
        return self.runtime.on_main(lambda: self.folder.read(name, self.last_written))
