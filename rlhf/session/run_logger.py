"""The run folder's logs: what goes into them, and reading it back."""

import json
import logging
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf.metrics.console import transcript
from rlhf.metrics.summary import Metrics, without_nan
from rlhf.runtime.processes import Runtime
from rlhf.runtime.trackers import Tracker
from rlhf.session.health import HealthMonitor
from rlhf.session.report_writer import ReportWriter
from rlhf.session.run_folder import RunFolder
from rlhf.session.samples import Sample
from rlhf.session.tracking import BackgroundTracker

log = logging.getLogger(__name__)

SHOWN = 4


class Record(NamedTuple):
    """What a stage adds to the logs."""

    metrics: Metrics
    samples: Sequence[Sample] = ()


class RunLogger:
    """Gathers an iteration's metrics, and writes them as one line. Writing and reading are collective."""

    def __init__(self, folder: RunFolder, health: HealthMonitor, trackers: Sequence[Tracker], runtime: Runtime) -> None:
        self.folder = folder
        self.health = health
        self.runtime = runtime
        self.trackers = [BackgroundTracker(tracker, folder) for tracker in trackers]
        self.last_written = -1
        self.metrics: Metrics = {}  # of the line to come
        self._samples: list[Sample] = []
        self._report = ReportWriter(folder.path)
        self._damage: list[str] = []  # what a resume has found, and opening the folder repairs

    def add(self, record: Record) -> None:
        self.metrics |= record.metrics
        self._samples += record.samples

    def write_iteration(self, iteration: int, metrics: Metrics) -> Metrics:
        """Write these metrics, which replace those that were added, and the samples. Returns the line."""
        line = self.write(iteration, metrics, self._samples)
        self.metrics, self._samples = {}, []
        return line

    def write(self, iteration: int, metrics: Metrics, samples: Sequence[Sample]) -> Metrics:
        line, stamp = without_nan({"iteration": iteration} | metrics), {"iteration": iteration}
        split = {"split": "train" if "time/iteration" in line else "eval"}

        def append() -> None:
            self.folder.open(self.last_written)
            self.folder.append("samples.jsonl", (stamp | sample for sample in samples))
            self.folder.append("warnings.jsonl", (stamp | split | {"text": text} for text in self.health.unwritten))
            self.folder.append("metrics.jsonl", [line])
            for tracker in self.trackers:
                tracker.send(
                    line, [sample | {"completion": transcript(sample)} for sample in samples], self.last_written + 1
                )
            self._report.refresh()

        self.runtime.on_main(append)
        if self.last_written < 0 and not self.runtime.on_one_machine:
            self.runtime.gather(self.folder.wait_until_seen)
        if self.last_written < 0:
            log.info(f"Run folder: {self.folder.path} ({self.runtime})")
        self.last_written, self.health.unwritten = max(self.last_written, iteration), []
        return line

    def close(self) -> None:
        try:
            if self._damage and sys.exception() is None:  # a finished run has written nothing
                self.folder.open(self.last_written)
            self._damage = []
            if self.folder.is_open:
                self._report.write("stopped")
            for tracker in self.trackers:
                tracker.close()
        finally:
            self.folder.close()

    def add_seconds(self, keys: Sequence[str], seconds: float) -> None:
        """An iteration that was stopped and resumed took the sum of its parts."""
        self.metrics |= {key: (self.metrics.get(key) or 0) + seconds for key in keys}

    def state_dict(self) -> dict[str, Any]:
        # As text, since a user's message may hold any key, also one that the checkpoint's format gives a meaning.
        samples = json.dumps(self._samples, default=str)
        return {"metrics": without_nan(self.metrics), "samples": samples, "log_marks": self.folder.log_marks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.metrics, self._samples = state["metrics"], json.loads(state["samples"])
        self.folder.log_marks = state["log_marks"]
        self._damage = self.folder.damage(self.folder.log_marks) if self.runtime.is_main else []
        for notice in self._damage:
            log.warning(notice)

    def read(self, name: str) -> list[dict[str, Any]]:
        return self.runtime.on_main(lambda: self.folder.read(name, self.last_written))

    def evaluation(self, iteration: int) -> Metrics:
        """Empty if there was none then."""
        lines = [line for line in self.read("metrics.jsonl") if line["iteration"] == iteration]
        return {key: value for line in lines for key, value in line.items() if key.startswith("eval/")}

    def before_and_after(self) -> list[tuple[Sample, Sample]]:
        """The first held-out prompts, not the best, each with its first and last completion."""
        logged = self.read("samples.jsonl")[::-1]  # so that, of several of one prompt, the first is kept
        before, after = (
            {repr(s["prompt"]): s for s in logged if s["split"] == "eval" and s["iteration"] == iteration}
            for iteration in (0, self.last_written)
        )
        return [(before[prompt], after[prompt]) for prompt in reversed(before) if prompt in after][:SHOWN]
