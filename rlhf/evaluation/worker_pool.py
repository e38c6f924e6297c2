"""The evaluation workers as a crew: each gets an equal share, and one that dies is replaced."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.errors import TrainingError
from rlhf.evaluation.runner import EvaluationBatch
from rlhf.evaluation.trials import MetricNames
from rlhf.metrics.summary import Metrics
from rlhf.runtime.worker import Died, Worker
from rlhf.utils.daemon_executor import in_background

log = logging.getLogger(__name__)

MOST_DEATHS = 3  # over one piece of work


class WorkerPool:
    """Each of `builders` makes, in its worker, what is then called with `(snapshot, method, *arguments)`."""

    def __init__(self, builders: Sequence[Callable[[], Callable[..., Any]]], threads: int) -> None:
        self.snapshot: Path | None = None  # the checkpoint to evaluate, or None for the untrained model
        self.notices: list[str] = []
        self.names = MetricNames()
        self._workers = [Worker(builder, threads) for builder in builders]
        self._closed = False
        self._ready = in_background(lambda: self._each([("names",)] * len(self._workers))[0])

    def wait_until_ready(self) -> None:
        self.names = self._ready.result()

    def roll_out(self, iteration: int, name: str, numbers: Sequence[int], budget: int | None) -> list[EvaluationBatch]:
        answers = self._each([("roll_out", iteration, name, share, budget) for share in self._shares(numbers)])
        return [played for answer in answers for played in answer]

    def run_evaluators(self, iteration: int, which: Sequence[int]) -> list[Metrics]:
        answers = self._each([("run_evaluators", iteration, share) for share in self._shares(which)])
        return [metrics for answer in answers for metrics in answer]

    def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.close()

    def _shares(self, items: Sequence[int]) -> list[Sequence[int]]:
        count = min(len(self._workers), len(items))
        return [items[len(items) * place // count : len(items) * (place + 1) // count] for place in range(count)]

    def _each(self, requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        answers = [in_background(partial(self._ask, self.snapshot, *numbered)) for numbered in enumerate(requests)]
        return [answer.result() for answer in answers]

    def _ask(self, snapshot: Path | None, number: int, request: tuple[Any, ...]) -> Any:
        worker = self._workers[number]
        for _ in range(MOST_DEATHS):
            try:
                return worker.call(snapshot, *request)
            except Died as death:
                if self._closed:
                    raise
                how = str(death)
                self.notices.append(f"Evaluation worker {number} {how}. A new one does its work again.")
                log.warning(self.notices[-1])
        raise TrainingError(
            f"Evaluation worker {number} has died {MOST_DEATHS} times over the same work; the last time it {how}. If "
            "memory ran out, set evaluation.devices, or lower evaluation.workers or sampler_memory_gb."
        )
