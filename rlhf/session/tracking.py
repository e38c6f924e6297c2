"""Passing the log on to the trackers. None of them can end a run, or hold it up."""

import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rlhf.config.tree import dotted
from rlhf.errors import UsageError, brief
from rlhf.metrics.summary import Metrics
from rlhf.runtime.trackers import Sample, Status, Tracker
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk
from rlhf.storage.run_files import records, without_keywords
from rlhf.utils.yaml_files import read_yaml

log = logging.getLogger(__name__)

SECONDS_TO_FINISH = 60.0
MOST_FAILURES = 5  # in a row

Lines = SimpleQueue[tuple[Metrics, Sequence[Sample]] | None]  # None ends them


class BackgroundTracker:
    """One tracker, on a thread of its own. It starts with the first line, when the run folder exists."""

    def __init__(self, tracker: Tracker, folder: RunFolder) -> None:
        self.tracker = tracker
        self.folder = folder
        self.status: Status = "FINISHED"  # what the tracker is told at `close`
        self._lines: Lines = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failures = 0
        self._warned = False
        self._note = Path(folder.path, f".{tracker.name}.json")
        self._run_id = self._stored_run_id()

    def send(self, line: Metrics, samples: Sequence[Sample], first_new_iteration: int) -> None:
        self._begin(first_new_iteration)
        self._lines.put((dict(line), samples))

    def close(self, seconds: float = SECONDS_TO_FINISH) -> None:
        if self._run_id and self.folder.is_open:  # a resumed run may fail, or finish, without logging another line
            self._begin(None)
        if self._thread:
            self._lines.put(None)
            self._thread.join(seconds)
            if self._thread.is_alive():
                log.warning(f"{self.tracker.name} does not answer, and may lack figures. metrics.jsonl has them all.")
            self._thread = None
            self._lines = SimpleQueue()

    def _begin(self, first_iteration: int | None) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._pass_on, args=(self._lines, first_iteration), daemon=True)
            self._thread.start()

    def _pass_on(self, lines: Lines, first_iteration: int | None) -> None:
        started = self._try(self._start, first_iteration)
        for line, samples in iter(lines.get, None):
            if self._failures >= MOST_FAILURES:
                continue
            started = started or self._try(self._start, int(line["iteration"] or 0))
            if started:
                self._log(line, samples)
        if started:
            self._try(self.tracker.finish, self.status)

    def _log(self, line: Metrics, samples: Sequence[Sample] = ()) -> None:
        iteration = int(line.pop("iteration") or 0)
        self._try(self.tracker.log, {key: value for key, value in line.items() if value is not None}, iteration)
        if any(sample["split"] == "eval" for sample in samples):
            self._try(self.tracker.log_samples, samples, iteration)

    def _start(self, first_iteration: int | None) -> None:
        earlier_id = self._run_id
        self._run_id = self.tracker.start(self.folder.path, earlier_id, first_iteration)
        if self._run_id:
            self._try(self._store_run_id)
        self._try(self.tracker.configure, without_keywords(dotted(self.folder.settings)))
        if self._run_id != earlier_id:  # a new tracked run of a resumed run gets the earlier lines too
            for line in filter(None, records(self.folder.path / "metrics.jsonl")):
                is_earlier = first_iteration is None or line["iteration"] < first_iteration
                if is_earlier and self._failures < MOST_FAILURES:
                    self._log(line)

    def _store_run_id(self) -> None:
        with disk.atomically(self._note) as draft:
            draft.write_text(json.dumps({"id": self._run_id, "folder": _place(self.folder.path)}), encoding="utf-8")

    def _stored_run_id(self) -> str | None:
        """None in a moved or copied folder, which must not write to the original's tracked run."""
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError, UsageError):
            note = json.loads(self._note.read_bytes())
            if isinstance(note, str):  # an older note is the id alone, and the settings say where it was written
                note = {"id": note, "folder": _place(Path(read_yaml(self.folder.config)["output"]))}
            is_own = self.tracker.stores_in_run_folder or note["folder"] == _place(self.folder.path)
            if is_own and re.fullmatch(r"[\w-][\w.-]*", note["id"]):  # the id becomes part of paths and URLs
                return note["id"]
        return None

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


@contextmanager
def reporting_status(
    sinks: Sequence[BackgroundTracker], has_finished: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Around a run's loop, so that the sinks know at `close` how it ended."""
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
        for sink in sinks:
            sink.status = status


def _place(folder: Path) -> str:
    """A digest, so that a folder that is passed on does not tell where it was."""
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
