"""This is the thread pool for calls that may hang, such as a user's reward or environment.

The standard library's pools each lack one of the two properties that such calls need. `ThreadPoolExecutor` joins its
threads at exit, so a hung call would keep the process alive. `multiprocessing.pool.ThreadPool` catches only
`Exception`, so after a `SystemExit` or any other `BaseException` its caller would wait for ever.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class DaemonExecutor(Executor):
    """Starts a daemon thread for each of the first `max_workers` calls. Submit from one thread at a time."""

    def __init__(self, max_workers: int = 1) -> None:
        self._threads_to_start = max_workers
        self._cancel_futures = False
        self._queue: SimpleQueue[Any] = SimpleQueue()  # pairs of a future and its call, and None after a shutdown

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._queue.put((future, partial(function, *arguments, **keywords)))
        if self._threads_to_start:
            self._threads_to_start -= 1
            threading.Thread(target=self._work, name="rlhf-executor", daemon=True).start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Never waits, whatever `wait` says, since a running call may never return."""
        self._cancel_futures = cancel_futures
        self._queue.put(None)

    def _work(self) -> None:
        for future, call in iter(self._queue.get, None):
            if self._cancel_futures:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
        self._queue.put(None)  # stops the next thread


def in_background(function: Callable[[], Result]) -> Future[Result]:
    with DaemonExecutor() as executor:
        return executor.submit(function)


def thread_map(function: Callable[..., Result], items: Iterable[Any], max_workers: int) -> list[Result]:
    """The results are in order. A single worker is the caller's own thread, whose signals some graders need."""
    if max_workers == 1:
        return [function(item) for item in items]
    executor = DaemonExecutor(max_workers)
    try:
        return list(executor.map(function, items))
    finally:
        executor.shutdown(cancel_futures=True)
