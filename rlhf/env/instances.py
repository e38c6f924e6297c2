"""This runs a user's Gymnasium-style environment, one instance for each episode, and validates what it returns."""

import inspect
import threading
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from rlhf.config.hooks import HookEntry
from rlhf.data.cells import BadContent
from rlhf.env.replies import reply_of
from rlhf.episode import Failure, Message, Observation
from rlhf.errors import UsageError, brief
from rlhf.hooks.loading import resolve
from rlhf.metrics.summary import finite
from rlhf.rewards.reward import LARGEST_SCORE, numbers_of
from rlhf.rewards.timeouts import guarded, is_async, too_slow
from rlhf.utils.daemon_executor import DaemonExecutor
from rlhf.utils.specs import name_of

SECONDS_TO_FINISH_A_CALL = 0.3  # before an environment is closed regardless. A clean-up after a signal gets one second


class EpisodeThread:
    """Runs one episode's calls. The sync ones share a thread, since a database connection, say, is bound to one.

    Python cannot kill a thread, so one whose call times out is abandoned.
    """

    def __init__(self, timeout: float | None, has_thread: bool) -> None:
        self._timeout = timeout
        self._has_thread = has_thread or timeout is not None
        self._executor = DaemonExecutor()

    def run(self, function: Callable[[], Any]) -> Any:
        """Returns the function's result, or a `Failure`."""
        call = partial(guarded, function, self._timeout)
        if not self._has_thread or is_async(function):
            return call()
        try:
            return self._executor.submit(call).result(self._timeout)
        except TimeoutError:
            self.close()
            return too_slow(self._timeout)

    def close(self) -> None:
        self._executor.shutdown()
        self._executor = DaemonExecutor()  # a later call must not queue behind a hung one


class Step(NamedTuple):
    """What an environment or the tools make of one turn."""

    reply: Observation | None = None
    reward: float | None = None
    terminated: bool = False
    truncated: bool = False
    metrics: Mapping[str, float] = {}  # the numbers in `info`


def load_factory(entry: HookEntry) -> Callable[[], Any]:
    factory = resolve(entry.spec, "environment")
    name = name_of(factory)
    if not callable(factory) or (hasattr(factory, "step") and not isinstance(factory, type)):
        raise UsageError(
            f"Each episode needs a {name} of its own. Give environment its class, or a function that makes one."
        )
    try:
        inspect.signature(factory).bind(**entry.kwargs)
    except TypeError as error:
        raise UsageError(f"Cannot make the environment {name} ({brief(error)}). Check its kwargs.") from None
    except ValueError:  # a built-in class may have no signature
        pass
    if isinstance(factory, type):
        _check_methods(factory, 1)
    return partial(factory, **entry.kwargs)


def _check_methods(environment: Any, unbound: int = 0) -> None:
    """`unbound` is 1 for a class, whose methods still take `self`, and 0 for an instance."""
    try:
        inspect.signature(environment.reset).bind(
            *range(unbound), **_accepted_keywords(environment.reset, seed=0, options={})
        )
        inspect.signature(environment.step).bind(*range(unbound + 1))
    except (AttributeError, TypeError) as error:
        raise UsageError(
            f"{name_of(environment)} is no environment ({brief(error)}). Give it def reset(self, seed, options), "
            "where options is the row, and def step(self, action)."
        ) from None


def _accepted_keywords(function: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


class Instance:
    """One episode's environment, and the thread on which it and the episode's tools run.

    An exception or a time-out fails the episode, and a malformed result ends the run. Without a factory, the episode
    has only tools, and its first turn that calls none is its last.
    """

    def __init__(self, factory: Callable[[], Any] | None, thread: EpisodeThread) -> None:
        self._factory = factory
        self.thread = thread
        self._name = name_of(factory)
        self._env: Any = None
        self._uses_text = True
        # After an error elsewhere, `close` may come while a call is still under way on another thread.
        self._busy = threading.RLock()

    def reset(self, seed: int, row: dict[str, Any]) -> Observation | Failure | None:
        """Returns the first observation, or None if that is the row's prompt."""
        assert self._factory
        with self._busy:
            result = self.thread.run(self._factory)
            if not isinstance(result, Failure):
                _check_methods(result)
                self._env = result
                keywords = _accepted_keywords(result.reset, seed=seed, options=deepcopy(row))
                result = self.thread.run(partial(result.reset, **keywords))
        if isinstance(result, Failure):
            return Failure(f"{self._name}.reset {result.cause}", blameless=True)
        if isinstance(result, tuple) and len(result) == 2:
            info = result[1] or {}
            if not isinstance(info, Mapping) or info.keys() >= {"role", "content"}:
                raise UsageError(
                    f"{self._name}.reset returned {result!r:.80}, which is not (observation, info). Put several "
                    "messages in a list."
                )
            result = result[0]
        first = self._observation(result, "reset")
        self._uses_text = isinstance(row["prompt"] if first is None else first, str)
        return first

    def step(self, text: str) -> Step | Failure:
        if self._factory is None:
            return Step(terminated=True)
        action: str | Message = text if self._uses_text else {"role": "assistant", "content": text}
        with self._busy:
            result = self.thread.run(partial(self._env.step, action))
        if isinstance(result, Failure):
            return Failure(f"{self._name}.step {result.cause}", result.blameless)
        try:
            reply, reward, terminated, truncated, info = result if isinstance(result, tuple | list) else ()
            number, _, _ = map(finite, (reward, terminated, truncated))
        except (TypeError, ValueError):
            raise UsageError(
                f"{self._name}.step returned {result!r:.80}. Make it return (observation, reward, terminated, "
                "truncated, info), with a number or None as the reward."
            ) from None
        if reward is not None and (number is None or abs(number) > LARGEST_SCORE):
            return Failure(f"{self._name}.step gave the reward {reward!r:.30}")
        is_over = bool(terminated or truncated)
        try:
            reply = self._observation(reply, "step")
        except UsageError:
            if not is_over or isinstance(reply, str):
                raise
            reply = None  # the policy never reads the last observation, and Gymnasium lets it be anything
        if reply is None and not is_over:
            raise UsageError(f"{self._name}.step gave no observation, and did not end. Return text or messages.")
        metrics = numbers_of(info) if isinstance(info, Mapping) else {}
        return Step(reply, None if number is None else float(number), bool(terminated), bool(truncated), metrics)

    def close(self) -> Failure | None:
        if self._busy.acquire(timeout=SECONDS_TO_FINISH_A_CALL):
            self._busy.release()
        env = self._env
        self._env = None
        try:
            result = self.thread.run(env.close) if hasattr(env, "close") else None
        finally:
            self.thread.close()
        return Failure(f"{self._name}.close {result.cause}") if isinstance(result, Failure) else None

    def _observation(self, value: Any, method: str) -> Observation | None:
        try:
            return None if value is None else reply_of(value)
        except BadContent as error:
            raise UsageError(
                f"{self._name}.{method} gave the observation {value!r:.80}{error.args[0]}. Make it text, or messages "
                "that each have a 'role' and a 'content'."
            ) from None
