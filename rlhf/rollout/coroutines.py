"""Each episode is a coroutine, which waits for the engine and for its environment. This runs many on one thread."""

import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from rlhf.env.connected import Call
from rlhf.errors import UsageError
from rlhf.inference.engine import Engine, Request
from rlhf.utils.daemon_executor import DaemonExecutor
from rlhf.utils.isolation import Modes, isolated

# It yields a request and gets its completion, or yields a call and gets its result. None waits only in lockstep.
Coroutine = Generator[Request | Call | None, Any, None]

# An idle engine waits this long for more replies. One that samples in waves could not let them join later.
GRACE_SECONDS = 0.03


class CoroutineRunner:
    """A coroutine goes on as soon as its own wait is over. In `lockstep`, all go on together, and so in a fixed order.

    Up to `concurrency` calls run at once, in threads. With 1 they run on this thread.
    """

    def __init__(self, engine: Engine, model: Any, concurrency: int, lockstep: bool) -> None:
        self._engine = engine
        self._model = model
        self._lockstep = lockstep
        self._threads = DaemonExecutor(concurrency) if concurrency > 1 else None
        self._ready: dict[int, Any] = {}  # what to send each coroutine that can go on, by its index
        self._requests: dict[int, int] = {}  # the index of the coroutine that waits, by the request's id
        self._calls = 0  # under way in threads
        self._returned: SimpleQueue[tuple[int, Future[Any]]] = SimpleQueue()
        self._start_time = 0.0  # before which the engine is not stepped while calls are under way
        self.waited = 0.0  # the seconds in which the engine stood idle for a call

    def run(self, coroutines: Sequence[Coroutine], on_end: Callable[[int], None]) -> None:
        """`on_end` is told the index of each coroutine that has finished."""
        modes = Modes(self._model)
        self._ready = dict.fromkeys(range(len(coroutines)))
        try:
            while self._ready or self._requests or self._calls:
                if self._ready and not (self._lockstep and (self._requests or self._calls)):
                    self._resume(coroutines, on_end)
                elif self._requests and not self._patience():
                    self._step_engine()
                if self._collect_results() and not self._calls:
                    modes.restore()  # several of them belong to the whole process, so not while a call still runs
        finally:
            if self._threads:
                self._threads.shutdown(cancel_futures=True)
            for id in self._requests:
                self._engine.abort(id)

    def _resume(self, coroutines: Sequence[Coroutine], on_end: Callable[[int], None]) -> None:
        ready = sorted(self._ready.items())
        self._ready = {}
        waits = {}
        with isolated(self._model):  # a coroutine runs the user's connectors and callbacks
            for index, result in ready:
                try:
                    waits[index] = coroutines[index].send(result)
                except StopIteration:
                    continue
        for index, _ in ready:
            if index not in waits:
                on_end(index)
            elif isinstance(wait := waits[index], Request):
                if not self._requests:
                    self._start_time = time.perf_counter() + GRACE_SECONDS
                self._requests[wait.id] = index
                self._engine.submit(wait)
            elif wait is None:
                self._ready[index] = None
            else:
                self._start(index, wait)

    def _start(self, index: int, call: Call) -> None:
        if self._threads:
            self._calls += 1
            self._threads.submit(call).add_done_callback(lambda future: self._returned.put((index, future)))
            return
        start = time.perf_counter()
        with isolated(self._model):
            self._ready[index] = call()
        self.waited += time.perf_counter() - start

    def _step_engine(self) -> None:
        for completion in self._engine.step():
            if completion.id not in self._requests:
                raise malformed(completion)
            self._ready[self._requests.pop(completion.id)] = completion

    def _patience(self) -> float | None:
        """How many seconds to wait for a call to return. None is for as long as it takes."""
        if not self._calls or (self._ready and not self._lockstep):
            return 0
        return max(self._start_time - time.perf_counter(), 0) if self._requests else None

    def _collect_results(self) -> bool:
        """Take the results of the calls that have returned. Returns whether there were any."""
        returned: list[tuple[int, Future[Any]]] = []
        start = time.perf_counter()
        with suppress(Empty):
            while len(returned) < self._calls:
                returned.append(self._returned.get(timeout=0 if returned else self._patience()))
        self.waited += time.perf_counter() - start
        self._calls -= len(returned)
        self._ready |= {index: future.result() for index, future in returned}
        return bool(returned)


def malformed(completion: object) -> UsageError:
    return UsageError(
        f"The engine returned {completion!r:.200}. A completion needs the id of an unfinished request, at least "
        "one token, and a finite log-prob for each. Test the engine with rlhf.check_engine."
    )
