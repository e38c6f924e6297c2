"""The pool gives each evaluation worker an equal share of the work, and replaces one that dies."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from rlhf.errors import TrainingError
from rlhf.evaluation.plan import EvaluationPlan, HasTime, Measurement
from rlhf.evaluation.trials import MetricNames
from rlhf.runtime.worker import Died, Worker
from rlhf.utils.daemon_executor import in_background

log = logging.getLogger(__name__)

MAX_DEATHS = 3  # of a worker over one request


class WorkerPool:
    """Runs one evaluation at a time in its workers. A closed pool stays closed, so nothing restarts its workers."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._snapshot: Path | None = None  # the checkpoint to evaluate, or None for the untrained model
        self._notices: list[str] = []
        self._closed = False
        # A worker loads its model at its first request, so send one now.
        self._ready = in_background(partial(self._gather, [("names",)] * len(workers)))

    def wait_until_ready(self) -> MetricNames:
        """Returns the names of the rewards and judges that the workers have loaded."""
        return self._ready.result()[0]

    def measure(
        self, plan: EvaluationPlan, snapshot: Path | None, iteration: int, has_time: HasTime | None
    ) -> Measurement:
        names = self.wait_until_ready()
        self._snapshot = snapshot
        measurement = plan.measure(self._execute, names, iteration, has_time)
        measurement.notices = self._notices
        self._notices = []
        return measurement

    def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.close()

    def _execute(self, method: str, numbers: Sequence[int], *arguments: Any) -> list[Any]:
        """Call the method in each worker with a shard of `numbers`, and concatenate the results."""
        count = min(len(self._workers), len(numbers))
        starts = [len(numbers) * index // count for index in range(count)]
        requests = [(method, numbers[start:end], *arguments) for start, end in pairwise([*starts, None])]
        return list(chain(*self._gather(requests)))

    def _gather(self, requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The n-th request goes to the n-th worker, and all of them run at once."""
        futures = [in_background(partial(self._call, index, *request)) for index, request in enumerate(requests)]
        return [future.result() for future in futures]

    def _call(self, index: int, *request: Any) -> Any:
        for _ in range(MAX_DEATHS):
            try:
                return self._workers[index].call(self._snapshot, *request)
            except Died as death:
                if self._closed:
                    raise
                how = str(death)
                self._notices.append(f"Evaluation worker {index} {how}. A new one does its work again.")
                log.warning(self._notices[-1])
        raise TrainingError(
            f"Evaluation worker {index} has died {MAX_DEATHS} times over the same work; the last time it {how}. If "
            "memory ran out, set evaluation.devices, or lower evaluation.workers or sampler_memory_gb."
        )
