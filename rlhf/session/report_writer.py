"""Keeps the run's report.html up to date. A failure to write it never ends the run."""

import logging
import time
from pathlib import Path

from rlhf.errors import brief
from rlhf.reports import html
from rlhf.reports.run import State, read

log = logging.getLogger(__name__)

SHORTEST_PAUSE = 20  # seconds
SHARE_OF_TIME = 0.01  # a long run's report takes seconds, and so is written less often


class ReportWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_warned = False
        self._due = time.monotonic() + SHORTEST_PAUSE

    def refresh(self) -> None:
        if time.monotonic() >= self._due:
            self.write("running")

    def write(self, state: State) -> None:
        start = time.monotonic()
        try:
            html.write([read(self._folder, state)], self._folder / html.NAME)
        except Exception as error:
            if not self._has_warned:
                log.warning(f"{html.NAME} could not be written ({brief(error)}). `rlhf report` makes it from the logs.")
            self._has_warned = True
        now = time.monotonic()
        self._due = now + max(SHORTEST_PAUSE, (now - start) / SHARE_OF_TIME)
