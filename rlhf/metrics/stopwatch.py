import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Seconds by stage, as metrics. Each stage ends by reading a result, so a GPU's queue is counted."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = defaultdict(float)

    @contextmanager
    def time(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.metrics[f"time/{stage}"] += time.perf_counter() - start
