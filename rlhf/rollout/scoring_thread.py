"""The thread that calls the rewards while the learner trains."""

import _signal  # type: ignore[import-not-found, unused-ignore]
import logging
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from rlhf.episode import Scores
from rlhf.models.patching import Patch, patched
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
        """Many graders set an alarm, and score 0 on any exception. On this thread, they would score everything 0."""
        scores = None
        thread = threading.current_thread()
        set_handler = _signal.signal

        def watched(*arguments: Any) -> Any:
            if threading.current_thread() is not thread:
                return set_handler(*arguments)
            self._can_score = False
            raise Cancelled

        if hasattr(signal, "SIGALRM") and callable(signal.getsignal(signal.SIGALRM)):  # it would fire in the learner
            self._can_score = False
        else:
            # `signal.signal` calls this one, however it was imported.
            watching = patched(Patch(vars(_signal), "signal", watched))
            with suppress(Cancelled), memory.advice("reward"), isolated(), self._scorer.ready(), watching:
                scores = score()
        if self._can_score:
            return scores
        log.warning(
            "A reward seems to use a signal, which only the main thread gets, so the learner waits for the rewards. "
            "Give that reward a timeout, which moves it to a process of its own."
        )
        return None
