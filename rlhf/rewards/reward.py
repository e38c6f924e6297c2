"""One reward: for each episode a finite number, None (it does not apply), or a failure."""

import inspect
import socket
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import Any

from rlhf.episode import Episode, Failure
from rlhf.errors import UsageError, brief, suggestion
from rlhf.rewards import calls
from rlhf.rewards.settings import RewardEntry
from rlhf.runtime import memory

Outcome = float | Failure | None

BUILT_IN_KEYWORDS = ("prompts", "completions", "completion_ids")
LARGEST_SCORE = 1e18  # its square must be finite in fp32


class Reward:
    def __init__(self, name: str, function: Callable[..., Any], entry: RewardEntry, is_model: bool = False) -> None:
        self.name, self.function, self.entry, self.is_model = name, function, entry, is_model
        self.as_messages = bool(entry.messages)
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._accepted = {parameter.name for parameter in named if parameter.kind != parameter.POSITIONAL_ONLY}
        self._required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        self._takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)

    def check_signature(self, columns: Collection[str]) -> None:
        """Refuse now what would otherwise fail at every call."""
        for column in self.entry.columns.values():
            if column not in columns:
                raise UsageError(f"The reward '{self.name}' renames the column '{column}'. Pick from {list(columns)}.")
        for keyword in (*self.entry.kwargs, *self.entry.columns):
            if not self._takes(keyword):
                hint = suggestion(keyword, self._accepted)
                raise UsageError(f"The reward '{self.name}' takes no keyword '{keyword}'.{hint} Correct its entry.")
        offered = [*BUILT_IN_KEYWORDS, *columns, *self.entry.columns, *self.entry.kwargs]
        for keyword in self._required:
            if keyword not in offered or keyword not in self._accepted:
                raise UsageError(
                    f"The reward '{self.name}' needs '{keyword}', but is called with the keywords {offered}, each a "
                    f"list.{suggestion(keyword, offered)} Rename the argument, or add that column to the data."
                )

    def _takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._accepted

    def __call__(self, episodes: Sequence[Episode]) -> list[Outcome]:
        (outcomes,) = self._call_each([episodes])
        if not isinstance(outcomes, Failure):
            return outcomes
        if outcomes.blameless or len(episodes) == 1:
            return [outcomes] * len(episodes)
        # One bad completion must not spoil the rest, nor hide among them.
        singly = self._call_each([[episode] for episode in episodes])
        return [result if isinstance(result, Failure) else result[0] for result in singly]

    def _call_each(self, batches: Sequence[Sequence[Episode]]) -> list[list[Outcome] | Failure]:
        timeout = self.entry.timeout
        futures = [calls.start(partial(self.function, **self._keywords(batch)), timeout) for batch in batches]
        deadline = time.monotonic() + (timeout or 0)
        return [self._collect(future, len(batch), deadline) for future, batch in zip(futures, batches, strict=True)]

    def _collect(self, future: Future[Any], count: int, deadline: float) -> list[Outcome] | Failure:
        try:
            error = future.exception(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            return Failure(f"'{self.name}' took over {self.entry.timeout:g} s")
        if error is None:
            return [self._outcome(value) for value in self._values(future.result(), count)]
        if self.is_model and memory.ran_out(error):  # no fault of the completions
            raise error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(f"'{self.name}' raised {brief(error)} at {frame.filename}:{frame.lineno}", _unreachable(error))

    def _keywords(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        contents, texts = [episode.prompt for episode in episodes], [episode.completion for episode in episodes]
        names = dict.fromkeys(name for episode in episodes for name in episode.columns)
        columns = {name: [episode.columns.get(name) for episode in episodes] for name in names}
        offered: dict[str, Any] = columns | {keyword: columns[name] for keyword, name in self.entry.columns.items()}
        offered["completion_ids"] = [episode.actions for episode in episodes]
        offered["prompts"] = [_messages("user", content) for content in contents] if self.as_messages else contents
        offered["completions"] = [_messages("assistant", text) for text in texts] if self.as_messages else texts
        taken = {keyword: values for keyword, values in offered.items() if self._takes(keyword)}
        # Copies, because a reward that appends to a conversation would otherwise change the data set.
        return {keyword: [deepcopy(value) for value in values] for keyword, values in taken.items()} | self.entry.kwargs

    def _values(self, result: Any, count: int) -> Sequence[Any]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if hasattr(values, "__iter__") and not isinstance(values, str | bytes | Mapping | set):
            values = list(values)
            if len(values) == count:
                return values
        found = f"{len(values)} scores" if isinstance(values, list) else f"{result!r:.60}"
        raise UsageError(
            f"The reward '{self.name}' returned {found} for {count} completions. "
            "Make it return a list with one number, or None, for each completion."
        )

    def _outcome(self, value: Any) -> Outcome:
        if value is None:
            return None
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            score = float(value)
        except OverflowError:
            score = float("inf")
        except (TypeError, ValueError):
            raise UsageError(
                f"The reward '{self.name}' returned {value!r:.60} as a score. Make each score one number, or None."
            ) from None
        return score if abs(score) <= LARGEST_SCORE else Failure(f"'{self.name}' returned {score}")


def _messages(role: str, content: Any) -> Any:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _unreachable(error: BaseException | None) -> bool:
    """A server that never saw the completion cannot have been broken by it. One that hung up may have been."""
    for _ in range(10):  # HTTP clients wrap the socket's error in several of their own
        if type(error) is ConnectionError or isinstance(error, ConnectionRefusedError | socket.gaierror):
            return True
        error = error and (error.__cause__ or error.__context__)
    return False
