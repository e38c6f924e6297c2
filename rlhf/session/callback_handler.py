"""Running the user's hooks so that none can leave the processes out of step, or the run's state half changed."""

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
from rlhf.utils.isolation import isolated


class CallbackHandler:
    """Every method is collective. It also keeps the state of the connectors and the algorithm, which are hooks too."""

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
        self._training_logger = MetricsLogger(setup.reducers)
        self._evaluation_logger = MetricsLogger(setup.reducers)
        self._hooks = {"callbacks": setup.callbacks, "connectors": connectors, "algorithm": algorithms}
        self._error: BaseException | None = None

    def fire(self, event: str, iteration: int, *arguments: Any) -> None:
        """An exception is kept for `stop_if_asked`, since the run may not be at a point where it can be saved."""
        if self._listens(event):
            evaluating = event.startswith("on_evaluation")
            events = EventDispatcher(self.setup, iteration, evaluating)
            with self._deferring_errors(), isolated(self.setup.model):
                events.fire(event, *arguments)
            self.merge(self.runtime.gather(events.output), evaluating)

    def merge(self, outputs: Iterable[CallbackOutput], evaluating: bool) -> None:
        """Take in what callbacks have logged, and any request to stop."""
        logger = self._evaluation_logger if evaluating else self._training_logger
        for logged, stop_reason in outputs:
            self._stopping.stop(stop_reason)
            with self._deferring_errors():
                logger.merge([logged], "eval/" if evaluating else "")

    def finish_line(self, event: str, iteration: int, metrics: Metrics) -> Metrics:
        """Show the callbacks a line's metrics, and return it with what has been logged for it, the timers included."""
        evaluating = event == "on_evaluation_end"
        logger = self._evaluation_logger if evaluating else self._training_logger
        line = dict(metrics)
        with self._deferring_errors():
            for key in metrics:
                # A blocking evaluation's timer, which shares its iteration's line, has been reduced already.
                if key.startswith("time/") and evaluating == ("evaluation" in key):
                    logger.log(key, line.pop(key))
            if not evaluating:
                logger.log("time/iteration_ema", metrics.get("time/iteration"), "ema")
        if self._listens(event):  # they see a copy's result, since they may add to the same keys
            self.fire(event, iteration, {"iteration": iteration} | deepcopy(logger).reduce() | line)
        logged = logger.reduce()
        with self._deferring_errors():
            joined(line | {"iteration": iteration}, logged, "A callback logged")
        return line | {key: value for key, value in logged.items() if key not in (*line, "iteration")}

    def stop_if_asked(self) -> None:
        """Raise on every process if one has had a signal, or a callback has failed."""
        error = self._error
        self._error = None
        self.runtime.stop_if_asked(error)

    @contextmanager
    def starting(self, event: str, iteration: int) -> Iterator[None]:
        """Around the work that this event begins. If it fails, a resume does it again, so the hooks are put back."""
        before = self._local_state()
        reason = self._stopping.reason
        try:
            self.fire(event, iteration)
            self.stop_if_asked()
            yield
        except BaseException:
            self._restore(before)
            self._stopping.reason = reason
            raise

    def connectors_state(self) -> str:
        return state.dump(self._hooks["connectors"])

    def _listens(self, event: str) -> bool:
        return any(overrides(callback, event) for callback in self.setup.callbacks)

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self._error = self._error or error

    def _local_state(self) -> dict[str, Any]:
        loggers = {
            "logger": self._training_logger.state_dict(),
            "evaluation_logger": self._evaluation_logger.state_dict(),
        }
        return loggers | {kind: state.dump(hooks) for kind, hooks in self._hooks.items()}

    def _restore(self, local: dict[str, Any]) -> None:
        self._training_logger.load_state_dict(local["logger"])
        self._evaluation_logger.load_state_dict(local["evaluation_logger"])
        for kind, hooks in self._hooks.items():
            state.restore(hooks, local[kind])

    def state_dict(self) -> dict[str, Any]:
        """Each process has hooks of its own."""
        by_rank = self.runtime.gather(self._local_state)
        return by_rank[0] | {kind: [local[kind] for local in by_rank] for kind in self._hooks}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """On another number of processes, all get the first one's."""
        rank = self.runtime.rank if len(saved["callbacks"]) == self.runtime.world_size else 0
        loggers = {name: saved[name] for name in ("logger", "evaluation_logger")}
        self._restore(loggers | {kind: saved[kind][rank] for kind in self._hooks})
