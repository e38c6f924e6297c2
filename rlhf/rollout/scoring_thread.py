"""The thread that calls the rewards while the learner trains."""

import _signal  # type: ignore[import-not-found, unused-ignore]
import logging
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from rlhf.episode import Scores
from rlhf.rewards.scorer import Scorer
from rlhf.runtime import memory
from rlhf.utils.daemon_executor import DaemonExecutor
from rlhf.utils.isolation import Cancelled, isolated

log = logging.getLogger(__name__)


class ScoringThread:
    """It scores one batch at a time, in the order in which their sampling ends."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._executor = DaemonExecutor()
        self._can_score = not scorer.is_sharded  # gathering a reward model is collective
        self._is_vetted = False

    def after(self, sampling: Future[Any], score: Callable[[], list[Scores]]) -> Future[list[Scores] | None]:
        """The scores, or None if the learner's thread must compute them. Cancel the result to skip the scoring."""
        result: Future[list[Scores] | None] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    sampling.result()
                    result.set_result(self._score(score) if self._can_score else None)
                except BaseException as error:
                    result.set_exception(error)

        sampling.add_done_callback(lambda _: self._executor.submit(run))
        return result

    def close(self, timeout: float) -> None:
        """A thread that is still inside torch when the interpreter exits aborts the process, so this waits a little."""
        with suppress(TimeoutError):
            self._executor.submit(lambda: None).result(timeout)
        self._executor.shutdown(cancel_futures=True)

    def _score(self, score: Callable[[], list[Scores]]) -> list[Scores] | None:
        scores = None
        watching = nullcontext() if self._is_vetted else self._watching_for_signal_handlers()
        with suppress(Cancelled), memory.advice("reward"), isolated(), self._scorer.ready(), watching:
            scores = score()
        self._is_vetted = True
        if self._can_score:
            return scores
        log.warning(
            "A reward sets a signal handler, which only the main thread can, so the learner waits for the rewards. "
            "Give that reward a timeout, which moves it to a process of its own."
        )
        return None

    @contextmanager
    def _watching_for_signal_handlers(self) -> Iterator[None]:
        """Many graders set an alarm, and score 0 on any exception. On this thread, they would score everything 0."""

        def watch(_: object, event: str, function: object) -> None:
            if event == "c_call" and function is _signal.signal:
                self._can_score = False
                raise Cancelled

        previous = sys.getprofile()
        sys.setprofile(watch)
        try:
            yield
        finally:
            sys.setprofile(previous)
