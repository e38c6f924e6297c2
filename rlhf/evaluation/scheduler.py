"""The scheduler decides when a run is evaluated, and by which processes. It hands the results to the session."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from rlhf.evaluation.plan import HasTime, Measurement
from rlhf.evaluation.results import EvaluationResults
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.evaluation.setup import EvaluationSetup
from rlhf.evaluation.workers import EvaluationWorkers
from rlhf.hooks import state
from rlhf.session import checkpoint_format
from rlhf.session.session import RunSession
from rlhf.utils.daemon_executor import in_background

log = logging.getLogger(__name__)


@dataclass(eq=False)
class EvaluationScheduler:
    """Every method but `close` is collective. Each does only what is due and not done, so a run may stop anywhere.

    A blocking evaluation is part of its iteration. A parallel one reads a checkpoint while the training goes on, and
    the workers have at most one at a time.
    """

    setup: EvaluationSetup
    runner: EvaluationRunner
    workers: EvaluationWorkers | None  # only rank 0 has them
    results: EvaluationResults
    session: RunSession
    take_engine: Callable[[], None]  # collective: returns once the training's engine is free for an evaluation
    pending: int | None = None  # the iteration that the workers are to evaluate, or are evaluating

    def __post_init__(self) -> None:
        self.settings = self.setup.config.evaluation
        self._future: Future[Measurement] | None = None
        self._step_is_over = threading.Event()

    def after_update(self, iteration: int) -> None:
        """Run the blocking evaluation of the iteration that is under way, if one is due."""
        if not self.settings.parallel and self.session.is_due(self.settings.every, iteration):
            self._evaluate_now(iteration)

    def between_iterations(self) -> None:
        """Run a blocking evaluation that is missing, such as the untrained model's. Or keep a parallel one going."""
        session = self.session
        # A branch has no checkpoint of where it began, which a parallel evaluation would need.
        is_at_branch = session.origin.iteration or session.origin.steps is not None
        if self.settings.every and is_at_branch and session.last_evaluation < 0:
            self._evaluate_now(session.iteration)
        if self.settings.parallel and self.settings.every:
            self._advance_parallel()
            return
        self._give_up("evaluation is no longer parallel")
        if self._is_missing():
            self._evaluate_now(self.session.iteration)

    def _is_missing(self) -> bool:
        iteration, steps = self.session.position
        has_begun = iteration in (self.session.last_evaluation, self.pending)
        return steps is None and self.session.is_due(self.settings.every, iteration) and not has_begun

    def _evaluate_now(self, iteration: int) -> None:
        session = self.session
        uses_workers = self.settings.worker_count > 0
        if not uses_workers:
            self.take_engine()
        # The duration `auto` is as long as the iteration took. The first and the last evaluation take each prompt once.
        seconds = (
            None
            if session.is_last(iteration) or session.is_first(iteration)
            else session.logger.metrics.get("time/iteration")
        )
        with (
            session.checkpoints.temporary(iteration)
            if uses_workers and (iteration or session.setup.branch)
            else nullcontext() as snapshot
        ):
            deadline = time.monotonic() + (seconds or 0)
            has_time = None if seconds is None else lambda: time.monotonic() < deadline
            with session.callbacks.starting("on_evaluation_start", iteration):
                if uses_workers:
                    self._start_workers(iteration, snapshot, has_time)
                    measurement = cast(Measurement, self._result_of_workers(wait=True))
                else:
                    with self._preserving_state():
                        measurement = self.setup.plan.measure_in_process(
                            self.runner, self.setup.hooks.evaluators, iteration, has_time
                        )
                record = self.results.record_of(iteration, measurement)
        session.record_evaluation(iteration, record)

    @contextmanager
    def _preserving_state(self) -> Iterator[None]:
        """Rewards and connectors may keep state, and draw from the global generators. Training must not see that."""
        device = self.session.runtime.device
        connectors = self.setup.hooks.connectors
        connector_states = state.dump(connectors)
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            state.restore(connectors, connector_states)
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def _advance_parallel(self) -> None:
        session = self.session
        was_running = self._future is not None
        self._start_pending()  # a resumed run may have a pending evaluation that is not running yet
        if was_running or self._is_missing():
            self._collect(wait=self._is_missing())  # the training waits, so that snapshots cannot pile up
        if self._is_missing():
            session.callbacks.fire("on_evaluation_start", session.iteration)
            self._set_pending(session.iteration)
            session.save()
            self._start_pending()
        if session.is_finished:
            self._collect(wait=True)
            session.save()

    def _set_pending(self, iteration: int | None) -> None:
        self.pending = iteration
        self.session.checkpoints.pin(iteration)

    def _start_pending(self) -> None:
        if self.pending is not None and self._future is None:
            step_is_over = self._step_is_over = threading.Event()
            is_timed = self.pending > 0 and not self.session.is_finished
            has_time = (lambda: not step_is_over.is_set()) if is_timed else None
            self._start_workers(self.pending, self.session.checkpoints.pinned, has_time)

    def _collect(self, wait: bool) -> None:
        """Record the pending evaluation, if it is finished."""
        iteration = self.pending
        if iteration is None:
            return
        self._step_is_over.set()
        began = time.perf_counter()
        if measurement := self._result_of_workers(wait):
            waited = time.perf_counter() - began
            record = self.results.record_of(iteration, measurement)
            record.metrics["time/evaluation_wait"] = waited
            self._set_pending(None)
            self.session.record_evaluation(iteration, record)

    def _give_up(self, why: str) -> None:
        """Forget a pending evaluation. One of the current weights can be run again, so it needs no warning."""
        if self.pending not in (None, self.session.iteration):
            text = f"The evaluation of iteration {self.pending} is left out: {why}."
            self.session.health.warn({f"lost {self.pending}": text})
        self._set_pending(None)

    def check_snapshot(self) -> None:
        """On a resume, give up a pending evaluation whose checkpoint is damaged."""
        snapshot = self.session.checkpoints.pinned
        if snapshot is None or snapshot == self.session.setup.checkpoint:  # the resume has checked that one
            return
        if damage := self.session.runtime.on_main(lambda: checkpoint_format.damage(snapshot)):
            self._give_up(f"its checkpoint is damaged ({damage})")

    def _start_workers(self, iteration: int, snapshot: Path | None, has_time: HasTime | None) -> None:
        self._future = Future()  # on the other ranks, this only marks that an evaluation is running
        if self.workers:
            pool = self.workers.pool()
            self._future = in_background(partial(pool.measure, self.setup.plan, snapshot, iteration, has_time))

    def _result_of_workers(self, wait: bool) -> Measurement | None:
        """Every rank gets rank 0's measurement or its exception, or None if the workers are not done."""
        future = self._future
        poll = future.result if self.workers and future and (wait or future.done()) else lambda: None
        measurement = self.session.runtime.attempt(poll)[0]
        if measurement:
            self._future = None
        return measurement

    def close(self) -> None:
        """End the workers. They start again if they are needed."""
        self._future = None
        if self.workers:
            self.workers.close()

    def state_dict(self) -> dict[str, Any]:
        return {"pending": self.pending} | self.results.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_pending(state["pending"])
        self.results.load_state_dict(state)
