"""Calling a user's function, plain or async, here or in a process that can be ended. Nothing here loads torch."""

import asyncio
import inspect
import socket
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from queue import LifoQueue
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from rlhf.episode import Failure
from rlhf.errors import UsageError, brief
from rlhf.runtime.worker import Died, Worker, in_background

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_STARTING = threading.Lock()  # or two first calls at once would each make an event loop


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    loggers: tuple[str, ...] = ()  # those of TRL's two logging functions that it takes


class Returned(NamedTuple):
    value: Any
    logged: dict[str, Any]


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for every call, since async clients are bound to theirs. A notebook's own loop is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlhf-rewards", daemon=True).start()
    return loop


def call_here(
    function: Callable[..., Any], timeout: float | None, passes: Callable[[BaseException], bool], call: Call
) -> Returned | Failure:
    logged: dict[str, Any] = {}
    loggers = {"log_metric": logged.__setitem__, "log_extra": lambda *_, **__: None}
    keywords = {name: loggers[name] for name in call.loggers} | call.keywords
    result = guarded(partial(function, *call.arguments, **keywords), timeout, passes)
    if isinstance(result, Failure):
        return result
    return guarded(lambda: Returned(_plain(result), _plain(logged)), None, passes)


def guarded(function: Callable[[], Any], timeout: float | None, passes: Callable[[BaseException], bool]) -> Any:
    """`timeout` cancels an async function. An error that `passes` is raised, and any other is a `Failure`."""

    async def awaited(result: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await result
        except SystemExit as exit:  # it would stop the loop
            raise RuntimeError(f"exit({exit.code!r})") from None
        except TimeoutError:
            if limit.expired():
                return too_slow(timeout)
            raise

    try:
        result = function()
        if inspect.isawaitable(result):
            with _STARTING:
                loop = _event_loop()
            result = asyncio.run_coroutine_threadsafe(awaited(result), loop).result()
        return result
    except (Exception, SystemExit) as error:  # a grader may run code that calls exit()
        if passes(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(f"raised {brief(error)} at {frame.filename}:{frame.lineno}", _unreachable(error))


def _plain(value: Any) -> Any:
    """A lazy result may yet raise, and a tensor should not travel."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    is_list = hasattr(value, "__iter__") and not isinstance(value, str | bytes | set | Failure)
    return [_plain(item) for item in value] if is_list else value


def too_slow(timeout: float | None) -> Failure:
    return Failure(f"took over {timeout:g} s")


def _unreachable(error: BaseException | None) -> bool:
    """A server that never saw the completion cannot have been broken by it. One that hung up may have been."""
    for _ in range(10):  # HTTP clients wrap the socket's error in several of their own
        if type(error) is ConnectionError or isinstance(error, ConnectionRefusedError | socket.gaierror):
            return True
        error = error and (error.__cause__ or error.__context__)
    return False


class Processes:
    """Each has a copy of the function, made by `make`. One whose call is too slow is killed, as a thread cannot be."""

    def __init__(self, name: str, make: Callable[[], Callable[..., Any]], count: int, timeout: float) -> None:
        try:
            cloudpickle.dumps(make)
        except Exception as error:
            raise UsageError(
                f"The reward '{name}' has a timeout, so it runs in a process of its own, but cannot be copied there "
                f"({brief(error)}). Give it by its spec, as file.py:function."
            ) from error
        self._timeout, self._idle = timeout, LifoQueue[Worker]()
        for _ in range(count):
            self._idle.put(Worker(partial(_answering, make), threads=1))

    def __call__(self, call: Call) -> Returned | Failure:
        worker = self._idle.get()
        try:
            worker.call(None)  # its start is not on the clock
            return worker.call(call, timeout=self._timeout)
        except TimeoutError:
            return too_slow(self._timeout)
        except Died as death:
            return Failure(f"crashed: its process {death}")
        finally:
            self._idle.put(worker)


def _answering(make: Callable[[], Callable[..., Any]]) -> Callable[[Call | None], Returned | Failure | None]:
    function = make()
    return lambda call: None if call is None else call_here(function, None, lambda _: False, call)


def each(
    work: Callable[[Item], Outcome], items: Sequence[Item], at_once: int, wanted: threading.Event
) -> list[Outcome]:
    """In order. Once `wanted` is cleared, no more are begun. One at a time, they run on the caller's thread."""
    numbered: Iterator[tuple[int, Item]] = iter(list(enumerate(items)))

    def share() -> list[tuple[int, Outcome]]:
        return [(place, work(item)) for place, item in numbered if wanted.is_set()]

    shares = [in_background(share) for _ in range(min(at_once, len(items)))] if at_once > 1 else []
    done = dict(pair for future in shares for pair in future.result()) if shares else dict(share())
    return [done[place] for place in sorted(done)]
