"""`Stopwatch` measures the `time/` metrics."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds up the seconds of each stage. A stage ends by reading a result, so queued GPU work is counted."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = defaultdict(float)

    @contextmanager
    def time(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(stage, time.perf_counter() - start)

    def add(self, stage: str, seconds: float) -> None:
        self.metrics[f"time/{stage}"] += seconds

    def move(self, seconds: float, stage: str, other_stage: str) -> None:
        """Count some of a stage's time as another's."""
        self.add(stage, -seconds)
        self.add(other_stage, seconds)
