"""Runs the user's callbacks, so that a failing one can neither desynchronise the ranks nor corrupt the run's state."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from rlhf.hooks import state
from rlhf.hooks.events import CallbackOutput, CallbackSetup, EventDispatcher
from rlhf.hooks.interfaces import Hook, overrides
from rlhf.hooks.metrics_logger import MetricsLogger
from rlhf.metrics.summary import Metrics, joined
from rlhf.runtime.processes import Runtime
from rlhf.session.early_stopping import EarlyStopping
from rlhf.storage.migrations import State
from rlhf.utils.isolation import isolated


class CallbackHandler:
    """Every method is collective. This also checkpoints the connectors and the algorithm, which are hooks too."""

    def __init__(
        self,
        setup: CallbackSetup,
        connectors: Sequence[Hook],
        algorithms: Sequence[Hook],
        stopping: EarlyStopping,
        runtime: Runtime,
    ) -> None:
        self.setup = setup
        self.runtime = runtime
        self._stopping = stopping
        self._loggers = {name: MetricsLogger(setup.reducers) for name in ("logger", "evaluation_logger")}
        self._hooks = {"callbacks": setup.callbacks, "connectors": connectors, "algorithm": algorithms}
        self._error: BaseException | None = None

    def fire(self, event: str, iteration: int, *arguments: Any) -> None:
        """Calls the callbacks. An exception is deferred to `stop_if_asked`, since the run may not be savable here."""
        if self._listens(event):
            evaluating = event.startswith("on_evaluation")
            events = EventDispatcher(self.setup, iteration, evaluating)
            with self._deferring_errors(), isolated(self.setup.model):
                events.fire(event, *arguments)
            self.merge(self.runtime.gather(events.output), evaluating)

    def merge(self, outputs: Iterable[CallbackOutput], evaluating: bool) -> None:
        """Takes in the metrics that callbacks have logged on each rank, and any request to stop."""
        for logged, stop_reason in outputs:
            self._stopping.stop(stop_reason)
            with self._deferring_errors():
                self._logger(evaluating).merge([logged], "eval/" if evaluating else "")

    def finish_line(self, event: str, iteration: int, metrics: Metrics) -> Metrics:
        """Passes a line's metrics to the callbacks. Returns the line with what they have logged, and reduced timers."""
        evaluating = event == "on_evaluation_end"
        logger = self._logger(evaluating)
        line = dict(metrics)
        with self._deferring_errors():
            for key in metrics:
                # A blocking evaluation's timer, which shares its iteration's line, has been reduced already.
                if key.startswith("time/") and evaluating == ("evaluation" in key):
                    logger.log(key, line.pop(key))
            if not evaluating:
                logger.log("time/iteration_ema", metrics.get("time/iteration"), "ema")
        if self._listens(event):  # reduce a copy, since the callbacks may still log to the same keys
            self.fire(event, iteration, {"iteration": iteration} | deepcopy(logger).reduce() | line)
        logged = logger.reduce()
        with self._deferring_errors():
            # This only raises if a callback's key clashes with a built-in one.
            joined(line | {"iteration": iteration}, logged, "A callback logged")
        return line | {key: value for key, value in logged.items() if key not in (*line, "iteration")}

    def stop_if_asked(self) -> None:
        """Raise on every process if one has had a signal, or a callback has failed."""
        error = self._error
        self._error = None
        self.runtime.stop_if_asked(error)

    @contextmanager
    def starting(self, event: str, iteration: int) -> Iterator[None]:
        """Fires the event, and wraps the work that it begins.

        If the work fails, a resume repeats it, event included. So the hooks' state is rolled back.
        """
        before = self._local_state()
        reason = self._stopping.reason
        try:
            self.fire(event, iteration)
            self.stop_if_asked()
            yield
        except BaseException:
            self._restore(before, before)
            self._stopping.reason = reason
            raise

    def connectors_state(self) -> str:
        return state.dump(self._hooks["connectors"])

    def _logger(self, evaluating: bool) -> MetricsLogger:
        return self._loggers["evaluation_logger" if evaluating else "logger"]

    def _listens(self, event: str) -> bool:
        return any(overrides(callback, event) for callback in self.setup.callbacks)

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self._error = self._error or error

    def _local_state(self) -> State:
        loggers = {name: logger.state_dict() for name, logger in self._loggers.items()}
        return loggers | {kind: state.dump(hooks) for kind, hooks in self._hooks.items()}

    def _restore(self, logger_states: State, hook_states: State) -> None:
        for name, logger in self._loggers.items():
            logger.load_state_dict(logger_states[name])
        for kind, hooks in self._hooks.items():
            state.restore(hooks, hook_states[kind])

    def state_dict(self) -> State:
        """Gathers the hooks' state from every rank, since each has its own instances."""
        by_rank = self.runtime.gather(self._local_state)
        return by_rank[0] | {kind: [local[kind] for local in by_rank] for kind in self._hooks}

    def load_state_dict(self, saved: State) -> None:
        """If the number of ranks has changed, every rank gets the state of rank 0."""
        rank = self.runtime.rank if len(saved["callbacks"]) == self.runtime.world_size else 0
        self._restore(saved, {kind: saved[kind][rank] for kind in self._hooks})
