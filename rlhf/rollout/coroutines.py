"""Each episode is a coroutine, which waits for the engine and for its environment. This runs many on one thread."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from rlhf.env.connected import Call
from rlhf.errors import UsageError
from rlhf.inference.engine import Completion, Engine, Request
from rlhf.utils.daemon_executor import DaemonExecutor
from rlhf.utils.isolation import Modes, isolated

# It yields a request and gets its completion, or yields a call and gets its result. None waits only in lockstep.
Coroutine = Generator[Request | Call | None, Any, Any]

# An idle engine waits this long for more replies. One that samples in waves could not let them join later.
GRACE_SECONDS = 0.03


@dataclass
class Job:
    """Coroutines that were added together."""

    size: int
    on_end: Callable[[int], None]  # is told the position of each that has returned
    returned: dict[int, Any] = field(default_factory=dict)  # by position

    @property
    def is_done(self) -> bool:
        return len(self.returned) == self.size

    @property
    def results(self) -> list[Any]:
        return [self.returned[position] for position in range(self.size)]


class CoroutineRunner:
    """A coroutine goes on as soon as its own wait is over. In `lockstep`, all go on together, and so in a fixed order.

    Up to `concurrency` calls run at once, in threads. With 1 they run on this thread. Each call of the engine is made
    inside `engine_lock`.
    """

    def __init__(
        self,
        engine: Engine,
        model: Any = None,
        concurrency: int = 1,
        lockstep: bool = False,
        engine_lock: AbstractContextManager[object] = nullcontext(),  # noqa: B008
    ) -> None:
        self._engine = engine
        self._engine_lock = engine_lock
        self._model = model
        self._modes = Modes(model)
        self._lockstep = lockstep
        self._threads = DaemonExecutor(concurrency) if concurrency > 1 else None
        self._indices = count()
        self._coroutines: dict[int, tuple[Coroutine, Job, int]] = {}  # each with its position in its job, by its index
        self._ready: dict[int, Any] = {}  # what to send each coroutine that can go on, by its index
        self._requests: dict[int, int] = {}  # the index of the coroutine that waits, by the request's id
        self._cached: dict[int, int] = {}  # the id under which the engine may keep a coroutine's KV cache, by its index
        self._calls = 0  # under way in threads
        self._returned: SimpleQueue[tuple[int, Future[Any]]] = SimpleQueue()
        self._start_time = 0.0  # before which the engine is not stepped while calls are under way
        self.waited = 0.0  # the seconds in which the engine stood idle for a call

    def run(self, coroutines: Sequence[Coroutine], on_end: Callable[[int], None] = lambda _: None) -> list[Any]:
        """Returns what each has returned, and closes the runner."""
        job = self.add(coroutines, on_end)
        try:
            while not job.is_done:
                self.advance()
        finally:
            self.close()
        return job.results

    def add(self, coroutines: Sequence[Coroutine], on_end: Callable[[int], None]) -> Job:
        job = Job(len(coroutines), on_end)
        for position, coroutine in enumerate(coroutines):
            index = next(self._indices)
            self._coroutines[index] = coroutine, job, position
            self._ready[index] = None
        return job

    def advance(self, longest_wait: float | None = None) -> None:
        """Do whatever can be done next. If that is nothing, wait for a call for at most so many seconds."""
        if self._ready and not (self._lockstep and (self._requests or self._calls)):
            self._resume()
        elif self._requests and not self._patience(longest_wait):
            self._step_engine()
        if self._collect_results(longest_wait) and not self._calls:
            self._modes.restore()  # several of them belong to the whole process, so not while a call still runs

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        with self._engine_lock:
            for id in {*self._requests, *self._cached.values()}:
                self._engine.abort(id)

    def _resume(self) -> None:
        ready = sorted(self._ready.items())
        self._ready = {}
        waits = {}
        with isolated(self._model):  # a coroutine runs the user's connectors and callbacks
            for index, result in ready:
                coroutine, job, position = self._coroutines[index]
                try:
                    waits[index] = coroutine.send(result)
                except StopIteration as end:
                    job.returned[position] = end.value
        for index, _ in ready:
            if index not in waits:
                self._end(index)
            elif isinstance(wait := waits[index], Request):
                self._submit(index, wait)
            elif wait is None:
                self._ready[index] = None
            else:
                self._start(index, wait)

    def _end(self, index: int) -> None:
        _, job, position = self._coroutines.pop(index)
        if index in self._cached:
            with self._engine_lock:
                self._engine.abort(self._cached.pop(index))  # there is no next turn to keep its KV cache for
        job.on_end(position)

    def _submit(self, index: int, request: Request) -> None:
        if not self._requests:
            self._start_time = time.perf_counter() + GRACE_SECONDS
        self._requests[request.id] = index
        if request.may_continue:
            self._cached[index] = request.id
        with self._engine_lock:
            self._engine.submit(request)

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
        with self._engine_lock:
            completions = self._engine.step()
        for completion in completions:
            if completion.id not in self._requests or not _is_well_formed(completion):
                raise UsageError(
                    f"The engine returned {completion!r:.200}. A completion needs the id of an unfinished request, at "
                    "least one token, and a finite log-prob for each. Test the engine with rlhf.check_engine."
                )
            self._ready[self._requests.pop(completion.id)] = completion

    def _patience(self, longest_wait: float | None) -> float | None:
        """How many seconds to wait for a call to return. None is for as long as it takes."""
        if not self._calls or (self._ready and not self._lockstep):
            return 0
        return max(self._start_time - time.perf_counter(), 0) if self._requests else longest_wait

    def _collect_results(self, longest_wait: float | None) -> bool:
        """Take the results of the calls that have returned. Returns whether there were any."""
        returned: list[tuple[int, Future[Any]]] = []
        start = time.perf_counter()
        with suppress(Empty):
            while len(returned) < self._calls:
                returned.append(self._returned.get(timeout=0 if returned else self._patience(longest_wait)))
        self.waited += time.perf_counter() - start
        self._calls -= len(returned)
        self._ready |= {index: future.result() for index, future in returned}
        return bool(returned)


def _is_well_formed(completion: Completion) -> bool:
    log_probs = completion.log_probs
    has_log_probs = 0 < len(completion.tokens) == len(log_probs) and math.isfinite(sum(log_probs))
    # The local engine's log-probs are NaN only if the weights are, and the learner reports that.
    return has_log_probs or completion.hidden_states is not None
