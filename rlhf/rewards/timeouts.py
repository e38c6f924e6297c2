"""Calling a user's function, plain or async, here or in a process that can be ended. Nothing here loads torch."""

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
MOST_LAZY_ITEMS = 1_000_000  # of an iterator that a reward returns, which may have no end
HELD_UP = Failure("was held up by a blocking call in another async function", blameless=True)


@dataclass(frozen=True)
class Raised(Failure):
    error: str = ""  # in brief, and without its place in the code
    is_plain_connection_error: bool = False  # which is how a user's own code says that a service is down


class RewardCall(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    loggers: tuple[str, ...] = ()  # those of TRL's two logging functions that it takes


class Returned(NamedTuple):
    value: Any
    logged: dict[str, Any]


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def call_here(
    function: Callable[..., Any],
    timeout: float | None,
    passes: Callable[[BaseException], bool],
    call: RewardCall,
    loops: EventLoops = USERS_LOOPS,
) -> Returned | Failure:
    logged: dict[str, list[Any]] = {}

    def log_metric(name: str, value: Any) -> None:
        logged.setdefault(name, []).append(_plain(value))

    loggers = {"log_metric": log_metric, "log_extra": lambda *_, **__: None}
    keywords = {name: loggers[name] for name in call.loggers} | call.keywords
    result = guarded(partial(function, *call.arguments, **keywords), timeout, passes, loops)
    if isinstance(result, Failure):
        return result
    return guarded(lambda: Returned(_plain(result), {name: _mean(own) for name, own in logged.items()}), None, passes)


def _mean(logged: list[Any]) -> Any:
    """As TRL reports it. A list has a value for each completion, and stays as it is."""
    numbers = [value for value in logged if isinstance(value, int | float)]
    return mean(numbers) if numbers else logged[-1]


def guarded(
    function: Callable[[], Any],
    timeout: float | None = None,
    passes: Callable[[BaseException], bool] = lambda _: False,
    loops: EventLoops = USERS_LOOPS,
) -> Any:
    """`timeout` cancels an async function. An error that `passes` is raised, and any other is a `Failure`."""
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
        if passes(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"raised {brief(error)} at {frame.filename}:{frame.lineno}"
        return Raised(cause, is_outage(error), brief(error), type(error) is ConnectionError)


def _plain(value: Any) -> Any:
    """A lazy result may yet raise, and a tensor should not travel."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, Iterator):
        value = list(islice(value, MOST_LAZY_ITEMS + 1))
        if len(value) > MOST_LAZY_ITEMS:
            raise OverflowError(f"its result has over {MOST_LAZY_ITEMS:,} items")
    is_list = hasattr(value, "__iter__") and not isinstance(value, str | bytes | set | Failure)
    return [_plain(item) for item in value] if is_list else value


def too_slow(timeout: float | None) -> Failure:
    return Failure(f"took over {timeout:g} s")


class Processes:
    """Each has a copy of the function, made by `make`. One whose call is too slow is killed, as a thread cannot be."""

    def __init__(self, name: str, make: Callable[[], Callable[..., Any]], count: int, timeout: float) -> None:
        try:
            pickled = cloudpickle.dumps(make)
        except Exception as error:
            raise UsageError(
                f"The reward '{name}' has a timeout, so it runs in a process of its own, but cannot be copied there "
                f"({brief(error)}). Give it by its spec, as file.py:function."
            ) from error
        self._timeout, self._idle = timeout, LifoQueue[Worker]()
        for _ in range(count):
            self._idle.put(Worker(partial(_answering, pickled, Placement.of_this_process()), threads=1))

    def __call__(self, call: RewardCall) -> Returned | Failure:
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


def _answering(pickled: bytes, placement: Placement) -> Callable[[RewardCall | None], Returned | Failure | None]:
    placement.adopt()  # first, since unpickling imports the user's modules
    function = cloudpickle.loads(pickled)()
    return lambda call: None if call is None else call_here(function, None, lambda _: False, call)
