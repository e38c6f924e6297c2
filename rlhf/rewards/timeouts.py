"""This calls a user's function, sync or async, under a time-out. Nothing here imports torch.

An async function is cancelled when its time is up. A sync one must run in a subprocess, which can be killed.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import LifoQueue
from typing import Any, NamedTuple

import cloudpickle

from rlhf.episode import Failure
from rlhf.errors import UsageError, brief
from rlhf.metrics.summary import mean
from rlhf.rewards.event_loops import EventLoops, HeldUp, TooSlow
from rlhf.rewards.outages import is_outage
from rlhf.runtime.gpu_affinity import Placement
from rlhf.runtime.worker import Died, Worker
from rlhf.utils.isolation import INTERRUPTIONS

USERS_LOOPS = EventLoops()
MOST_LAZY_ITEMS = 1_000_000  # a reward may return an iterator that has no end
HELD_UP = Failure("was held up by a blocking call in another async function", blameless=True)


@dataclass(frozen=True)
class Raised(Failure):
    """The failure of a call that raised an exception."""

    error: str = ""  # the exception in one line, without its file and line number
    is_plain_connection_error: bool = False  # this is how a user's code says that a service is down


class RewardCall(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    loggers: tuple[str, ...] = ()  # which of TRL's `log_metric` and `log_extra` the function takes


class Returned(NamedTuple):
    value: Any
    logged: dict[str, Any]


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def call_in_process(
    function: Callable[..., Any],
    timeout: float | None,
    should_raise: Callable[[BaseException], bool],
    call: RewardCall,
    loops: EventLoops = USERS_LOOPS,
) -> Returned | Failure:
    """Calls a reward function in this process, and collects the metrics that it logs."""
    logged: dict[str, list[Any]] = {}

    def log_metric(name: str, value: Any) -> None:
        logged.setdefault(name, []).append(_to_builtins(value))

    loggers = {"log_metric": log_metric, "log_extra": lambda *_, **__: None}
    keywords = {name: loggers[name] for name in call.loggers} | call.keywords
    result = guarded(partial(function, *call.arguments, **keywords), timeout, should_raise, loops)
    if isinstance(result, Failure):
        return result
    # Converting a lazy result runs the user's code too.
    return guarded(
        lambda: Returned(_to_builtins(result), {name: _reduce_logged(values) for name, values in logged.items()}),
        None,
        should_raise,
    )


def _reduce_logged(logged: list[Any]) -> Any:
    """The mean of the numbers, as TRL reports it. A logged list has a value for each completion, and is kept."""
    numbers = [value for value in logged if isinstance(value, int | float)]
    return mean(numbers) if numbers else logged[-1]


def guarded(
    function: Callable[[], Any],
    timeout: float | None = None,
    should_raise: Callable[[BaseException], bool] = lambda _: False,
    loops: EventLoops = USERS_LOOPS,
) -> Any:
    """Returns the function's result, or a `Failure` for any exception for which `should_raise` is false.

    `timeout` applies only to an async function.
    """
    try:
        result = function()
        return loops.run(result, timeout) if inspect.isawaitable(result) else result
    except TooSlow:
        return too_slow(timeout)
    except HeldUp:
        return HELD_UP
    except INTERRUPTIONS:
        raise
    except BaseException as error:  # a grader may run code that calls exit(), or pytest.fail()
        if should_raise(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"raised {brief(error)} at {frame.filename}:{frame.lineno}"
        return Raised(cause, is_outage(error), brief(error), type(error) is ConnectionError)


def _to_builtins(value: Any) -> Any:
    """Exhausts iterators and turns tensors into lists, so that the result can be sent to another process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _to_builtins(inner) for key, inner in value.items()}
    if isinstance(value, Iterator):
        value = list(islice(value, MOST_LAZY_ITEMS + 1))
        if len(value) > MOST_LAZY_ITEMS:
            raise OverflowError(f"its result has over {MOST_LAZY_ITEMS:,} items")
    is_list = hasattr(value, "__iter__") and not isinstance(value, str | bytes | set | Failure)
    return [_to_builtins(item) for item in value] if is_list else value


def too_slow(timeout: float | None) -> Failure:
    return Failure(f"took over {timeout:g} s")


class ProcessPool:
    """A pool of subprocesses with a copy of the function each. Unlike a thread, one that times out can be killed."""

    def __init__(self, name: str, make_function: Callable[[], Callable[..., Any]], count: int, timeout: float) -> None:
        try:
            pickled = cloudpickle.dumps(make_function)
        except Exception as error:
            raise UsageError(
                f"The reward '{name}' has a timeout, so it runs in a process of its own, but cannot be copied there "
                f"({brief(error)}). Give it by its spec, as file.py:function."
            ) from error
        self._timeout = timeout
        self._idle = LifoQueue[Worker]()
        for _ in range(count):
            self._idle.put(Worker(partial(_build_handler, pickled, Placement.of_this_process()), threads=1))

    def __call__(self, call: RewardCall) -> Returned | Failure:
        worker = self._idle.get()
        try:
            worker.call(None)  # waits for it to start, which must not count towards the time-out
            return worker.call(call, timeout=self._timeout)
        except TimeoutError:
            return too_slow(self._timeout)
        except Died as death:
            return Failure(f"crashed: its process {death}")
        finally:
            self._idle.put(worker)


def _build_handler(pickled: bytes, placement: Placement) -> Callable[[RewardCall | None], Returned | Failure | None]:
    """Runs in the subprocess. The handler takes a call, or None as a ping."""
    placement.adopt()  # first, since unpickling imports the user's modules
    function = cloudpickle.loads(pickled)()
    return lambda call: None if call is None else call_in_process(function, None, lambda _: False, call)
