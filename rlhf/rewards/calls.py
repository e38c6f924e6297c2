"""Calling a user's function, plain or async, under a time limit."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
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
        try:
            async with asyncio.timeout(timeout):
                return await result
        except SystemExit as exit:  # it would stop the loop
            raise RuntimeError(f"exit({exit.code!r})") from None

    def run() -> None:
        try:
            result = call()
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(awaited(result), _event_loop()).result()
            future.set_result(list(result) if isinstance(result, Iterator) else result)  # a lazy one may raise
        except (Exception, SystemExit) as error:  # a grader may run code that calls exit()
            future.set_exception(error)

    if timeout is None:
        run()
    else:  # a daemon, since a thread cannot be killed and a stuck one must not keep the process alive
        threading.Thread(target=run, daemon=True).start()
    return future
