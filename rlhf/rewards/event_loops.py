"""Awaiting users' coroutines from any thread, within a time limit that a blocking call in one cannot defeat.

The caller keeps the time, since a loop that is blocked runs no timer of its own.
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
GRACE_SECONDS = 1.0  # for a call that has been given up to let go of its loop


class TooSlow(Exception):
    """The call has had its time."""


class HeldUp(Exception):
    """The call had begun, and cannot go on, since another blocks its loop."""


class _Call:
    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.awaitable = awaitable
        self.result: Future[Any] = Future()
        self.task: asyncio.Task[None] | None = None
        self.left_at = math.inf  # when its caller stopped waiting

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


class _Loop:
    """An event loop on a thread of its own, which knows on whose behalf each task runs."""

    def __init__(self) -> None:
        self.events = asyncio.new_event_loop()
        self._owners: dict[asyncio.Task[Any], _Call | None] = {}
        self.events.set_task_factory(self._owned_task)
        self._beat()
        threading.Thread(target=self._run, name="rlhf-async", daemon=True).start()

    def _run(self) -> None:
        while True:
            with suppress(KeyboardInterrupt, SystemExit):  # asyncio lets these out of any task
                self.events.run_forever()

    def _owned_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = _CURRENT_CALL.get()
        task.add_done_callback(self._owners.pop)
        return task

    def _beat(self) -> None:
        self._last_beat = time.monotonic()
        self.events.call_later(GRACE_SECONDS / 4, self._beat)

    def holder(self) -> _Call | None:
        """The call whose code is running at this instant."""
        task = asyncio.current_task(self.events)
        return None if task is None else self._owners.get(task)

    def is_stuck(self) -> bool:
        holder = self.holder()
        return holder is not None and time.monotonic() - max(holder.left_at, self._last_beat) > GRACE_SECONDS


class EventLoops:
    """Calls share the first loop, since async clients are bound to theirs. Another stands in only while it is stuck."""

    def __init__(self) -> None:
        self._forget()
        if hasattr(os, "register_at_fork"):  # a fork has none of the threads
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._loops: list[_Loop] = []
        self._lock = threading.Lock()

    def _free_loop(self) -> _Loop:
        with self._lock:
            free = next((loop for loop in self._loops if not loop.is_stuck()), None)
            if free is None:
                self._loops.append(free := _Loop())
            return free

    def run(self, awaitable: Awaitable[Any], timeout: float | None) -> Any:
        """Its result, or its exception. Time in which another call holds the loop does not count."""
        loop = self._free_loop()
        call = _Call(awaitable)
        seconds_left = timeout or math.inf
        last_look = time.monotonic()
        loop.events.call_soon_threadsafe(call.start)
        try:
            while not wait([call.result], min(TICK_SECONDS, seconds_left)).done:
                now = time.monotonic()
                if loop.holder() in (None, call):
                    seconds_left -= now - last_look
                last_look = now
                if seconds_left <= 0:
                    raise TooSlow
                if loop.is_stuck():
                    if call.result.cancel():  # it has not begun
                        return self.run(awaitable, timeout)
                    raise HeldUp
            return call.result.result()
        finally:
            call.left_at = time.monotonic()
            if not call.result.done():
                loop.events.call_soon_threadsafe(call.cancel)
