"""This awaits users' coroutines from any thread, under a time-out that a blocking call in one cannot defeat.

The calling thread measures the time, because a blocked event loop runs no timers.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

TICK_SECONDS = 0.05
GRACE_SECONDS = 1.0  # how long an abandoned call may block its loop before the loop counts as stuck


class TooSlow(Exception):
    """The call has timed out."""


class HeldUp(Exception):
    """The call has started, and cannot continue because another call blocks its event loop."""


class _Call:
    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.awaitable = awaitable
        self.result: Future[Any] = Future()
        self.task: asyncio.Task[None] | None = None
        self.abandoned_at = math.inf  # when its caller stopped waiting

    def start(self) -> None:
        _CURRENT_CALL.set(self)
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        if self.result.set_running_or_notify_cancel():
            try:
                self.result.set_result(await self.awaitable)
            except BaseException as error:
                self.result.set_exception(error)

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()


_CURRENT_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


class _LoopThread:
    """An event loop on a thread of its own, which knows on whose behalf each task runs."""

    def __init__(self) -> None:
        self.events = asyncio.new_event_loop()
        self._owners: dict[asyncio.Task[Any], _Call | None] = {}
        self.events.set_task_factory(self._create_task)
        self._heartbeat()
        threading.Thread(target=self._run, name="rlhf-async", daemon=True).start()

    def _run(self) -> None:
        while True:
            with suppress(KeyboardInterrupt, SystemExit):  # asyncio lets these out of any task
                self.events.run_forever()

    def _create_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = _CURRENT_CALL.get()
        task.add_done_callback(self._owners.pop)
        return task

    def _heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()
        self.events.call_later(GRACE_SECONDS / 4, self._heartbeat)

    def running_call(self) -> _Call | None:
        """The call whose code is running at this instant."""
        task = asyncio.current_task(self.events)
        return None if task is None else self._owners.get(task)

    def is_stuck(self) -> bool:
        call = self.running_call()
        return call is not None and time.monotonic() - max(call.abandoned_at, self._last_heartbeat) > GRACE_SECONDS


class EventLoops:
    """All calls share one loop, because async clients are bound to theirs. Another is used only while it is stuck."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):  # a forked child inherits none of the loops' threads
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._loops: list[_LoopThread] = []
        self._lock = threading.Lock()

    def _free_loop(self) -> _LoopThread:
        with self._lock:
            for loop in self._loops:
                if not loop.is_stuck():
                    return loop
            self._loops.append(_LoopThread())
            return self._loops[-1]

    def run(self, awaitable: Awaitable[Any], timeout: float | None) -> Any:
        """Returns or raises as the awaitable does. Time in which another call blocks the loop does not count."""
        loop = self._free_loop()
        call = _Call(awaitable)
        seconds_left = timeout or math.inf
        last_poll = time.monotonic()
        loop.events.call_soon_threadsafe(call.start)
        try:
            while not wait([call.result], min(TICK_SECONDS, seconds_left)).done:
                now = time.monotonic()
                if loop.running_call() in (None, call):
                    seconds_left -= now - last_poll
                last_poll = now
                if seconds_left <= 0:
                    raise TooSlow
                if loop.is_stuck():
                    if call.result.cancel():  # it has not started, so it can move to another loop
                        return self.run(awaitable, timeout)
                    raise HeldUp
            return call.result.result()
        finally:
            call.abandoned_at = time.monotonic()
            if not call.result.done():
                loop.events.call_soon_threadsafe(call.cancel)
