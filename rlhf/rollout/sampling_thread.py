"""The thread that runs episodes' coroutines while the learner trains. It calls no collective."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any

from rlhf.inference.engine import Engine
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.rollout.coroutines import Coroutine, CoroutineRunner, Job
from rlhf.runtime import memory
from rlhf.utils.isolation import Cancelled, isolated

POLL_SECONDS = 0.02  # how long new work may go unseen while every episode waits for its environment


class FairLock(AbstractContextManager[None]):
    """With a plain lock, the thread that steps the engine would take it again before the learner woke up."""

    def __init__(self) -> None:
        self._next_in_line = threading.Lock()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._next_in_line:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


@dataclass(eq=False)
class Work:
    coroutines: AbstractContextManager[Sequence[Coroutine]]  # it is entered on the thread, and left once they are done
    on_end: Callable[[int], None] = lambda _: None
    stopwatch: Stopwatch | None = None  # it is charged an even share of the thread's time
    results: Future[list[Any]] = field(default_factory=Future)
    resources: ExitStack = field(default_factory=ExitStack)


class SamplingThread:
    """All work shares the engine and the environment's `concurrency`. An exception fails all of it."""

    def __init__(self, engine: Engine, engine_lock: AbstractContextManager[object], concurrency: int) -> None:
        self._engine = engine
        self._engine_lock = engine_lock
        self._concurrency = concurrency
        self._arrivals: SimpleQueue[Work | None] = SimpleQueue()  # None is the last
        self._is_stopped = False
        self._running: dict[Work, Job | None] = {}
        self._thread = threading.Thread(target=self._main, name="rlhf-sampling", daemon=True)
        self._thread.start()

    def start(self, work: Work) -> Future[list[Any]]:
        self._arrivals.put(work)
        return work.results

    def stop(self) -> None:
        """Abort what is unfinished, without waiting."""
        self._arrivals.put(None)

    def join(self, timeout: float | None) -> None:
        """After `stop`. `timeout` bounds the wait for an environment's call, but a step of the engine is waited for."""
        self._thread.join(timeout)
        with self._engine_lock:
            pass

    def _main(self) -> None:
        try:
            with memory.advice("sample"), isolated(), ExitStack() as stack:
                with self._engine_lock:
                    awake = stack.enter_context(ExitStack())
                    awake.enter_context(self._engine.awake())
                stack.callback(self._fall_asleep, awake)
                stack.callback(self._release_unfinished)
                runner = CoroutineRunner(self._engine, None, self._concurrency, engine_lock=self._engine_lock)
                self._sample(stack.enter_context(closing(runner)))
        except BaseException as error:
            for work in chain(self._running, self._admissions(block=True)):
                work.results.set_exception(error)

    def _sample(self, runner: CoroutineRunner) -> None:
        while True:
            self._admit(runner)
            start = time.perf_counter()
            waited = runner.waited
            runner.advance(POLL_SECONDS)
            self._charge(time.perf_counter() - start, runner.waited - waited)
            for work, job in list(self._running.items()):
                if job and job.is_done:
                    work.resources.close()
                    del self._running[work]
                    work.results.set_result(job.results)

    def _admit(self, runner: CoroutineRunner) -> None:
        for work in self._admissions(block=False):
            self._running[work] = None  # so that it fails with the rest if it cannot begin
            self._running[work] = runner.add(work.resources.enter_context(work.coroutines), work.on_end)
        if self._is_stopped:
            raise Cancelled

    def _admissions(self, block: bool) -> Iterator[Work]:
        """The work that arrives before `stop`. Without `block`, this waits only while nothing is running."""
        with suppress(Empty):
            while not self._is_stopped:
                if work := self._arrivals.get(block=block or not self._running):
                    yield work
                self._is_stopped = work is None

    def _charge(self, seconds: float, waited: float) -> None:
        stopwatches = [work.stopwatch for work in self._running if work.stopwatch]
        for stopwatch in stopwatches:
            stopwatch.add("sample", (seconds - waited) / len(stopwatches))
            if waited:
                stopwatch.add("environment", waited / len(stopwatches))

    def _release_unfinished(self) -> None:
        for work in self._running:
            work.resources.close()

    def _fall_asleep(self, awake: ExitStack) -> None:
        with self._engine_lock:
            awake.close()
