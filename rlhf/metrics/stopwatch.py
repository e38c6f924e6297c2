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
            self.metrics[f"time/{stage}"] += time.perf_counter() - start

    def move(self, seconds: float, stage: str, other_stage: str) -> None:
        """Count some of a stage's time as another's."""
        self.metrics[f"time/{stage}"] -= seconds
        self.metrics[f"time/{other_stage}"] += seconds
