"""Calling a user's function, plain or async, under a time limit."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for every call, since async clients are bound to theirs. A notebook's own loop is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlhf-rewards", daemon=True).start()
    return loop


def start(call: Callable[[], Any], timeout: float | None) -> Future[Any]:
    """Begin a call. Without a time limit it runs here and now, because some graders need the main thread's signals."""
    future: Future[Any] = Future()

    async def awaited(result: Awaitable[Any]) -> Any:
        return await asyncio.wait_for(result, timeout)

    def run() -> None:
        try:
            result = call()
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(awaited(result), _event_loop()).result()
            future.set_result(result)
        except Exception as error:
            future.set_exception(error)

    if timeout is None:
        run()
    else:  # a daemon, since a thread cannot be killed and a stuck one must not keep the process alive
        threading.Thread(target=run, daemon=True).start()
    return future
