"""Running the user's hooks so that none can leave the processes out of step, or the run's state half changed."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from rlhf.hooks import state
from rlhf.hooks.events import Audience, CallbackOutput, RunContext, heard, tell
from rlhf.hooks.interfaces import Hook, overrides
from rlhf.hooks.metrics_logger import MetricsLogger
from rlhf.metrics.summary import Metrics, joined
from rlhf.rl.inputs import Inputs
from rlhf.runtime.processes import Runtime
from rlhf.session.early_stopping import EarlyStopping
from rlhf.utils.isolation import isolated


class CallbackHandler:
    """Every method is collective."""

    def __init__(self, inputs: Inputs, audience: Audience, stopper: EarlyStopping, runtime: Runtime) -> None:
        self.audience, self.stopper, self.runtime = audience, stopper, runtime
        hooks = inputs.stage.hooks
        self.loggers = {False: MetricsLogger(hooks.reducers), True: MetricsLogger(hooks.reducers)}  # by `evaluating`
        self._hooks: dict[str, Sequence[Hook]] = {"callbacks": hooks.callbacks, "connectors": hooks.connectors}
        self._hooks["algorithm"] = [inputs.algorithm]
        self._error: BaseException | None = None

    def fire(self, event: str, iteration: int, *arguments: Any) -> None:
        """An error is kept for `stop_if_asked`, since the run may not be at a point where it can be saved."""
        if self._listens(event):
            run = RunContext(self.audience, iteration, evaluating=event.startswith("on_evaluation"))
            with self._error_kept(), isolated(self.audience.model):
                tell(run, event, *arguments)
            self.hear(self.runtime.gather(lambda: heard(run)), run.evaluating)

    def hear(self, answers: Iterable[CallbackOutput], evaluating: bool) -> None:
        for logged, stop in answers:
            self.stopper.stop(stop)
            with self._error_kept():
                self.loggers[evaluating].merge([logged], "eval/" if evaluating else "")

    def finish_line(self, event: str, iteration: int, figures: Metrics) -> Metrics:
        """Tell the callbacks of a line's figures, and add what has been logged for it, the timers included."""
        evaluating = event == "on_evaluation_end"
        logger, line = self.loggers[evaluating], dict(figures)
        with self._error_kept():
            # A blocking evaluation's timer, which shares its iteration's line, has been reduced already.
            for key in (key for key in figures if key.startswith("time/") and evaluating == ("evaluation" in key)):
                logger.log(key, line.pop(key))
            if not evaluating:
                logger.log("time/iteration_ema", figures.get("time/iteration"), "ema")
        if self._listens(event):  # on a copy, since they may add to the same keys
            self.fire(event, iteration, {"iteration": iteration} | deepcopy(logger).reduce() | line)
        logged = logger.reduce()
        with self._error_kept():
            joined(line | {"iteration": iteration}, logged, "A callback logged")
        return line | {key: value for key, value in logged.items() if key not in (*line, "iteration")}

    def stop_if_asked(self) -> None:
        """Raise on every process if one has had a signal, or a callback has failed."""
        error, self._error = self._error, None

        def raise_it() -> None:
            if error:
                raise error

        self.runtime.attempt(raise_it)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Around work that a resumed run does again."""
        before, reason = self._own_state(), self.stopper.reason
        try:
            yield
        except BaseException:
            self._restore(before)
            self.stopper.reason = reason
            raise

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Around an evaluation. Rewards and connectors may draw from the global generators."""
        device, connectors = self.runtime.device, self._hooks["connectors"]
        kept, of_python, of_numpy = state.dump(connectors), random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            state.restore(connectors, kept)
            random.setstate(of_python)
            np.random.set_state(of_numpy)

    def _listens(self, event: str) -> bool:
        return any(overrides(callback, event) for callback in self.audience.callbacks)

    @contextmanager
    def _error_kept(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self._error = self._error or error

    def _own_state(self) -> dict[str, Any]:
        loggers = {"logger": self.loggers[False].state_dict(), "evaluation_logger": self.loggers[True].state_dict()}
        return loggers | {kind: state.dump(hooks) for kind, hooks in self._hooks.items()}

    def _restore(self, own: dict[str, Any]) -> None:
        self.loggers[False].load_state_dict(own["logger"])
        self.loggers[True].load_state_dict(own["evaluation_logger"])
        for kind, hooks in self._hooks.items():
            state.restore(hooks, own[kind])

    def state_dict(self) -> dict[str, Any]:
        """Each process has hooks of its own."""
        shares = self.runtime.gather(self._own_state)
        return shares[0] | {kind: [share[kind] for share in shares] for kind in self._hooks}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """On another number of processes, all get the first one's."""
        rank = self.runtime.rank if len(saved["callbacks"]) == self.runtime.size else 0
        self._restore(saved | {kind: saved[kind][rank] if kind in saved else "{}" for kind in self._hooks})
