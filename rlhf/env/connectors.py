"""These are the connectors that come with the library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from rlhf.data.shapes import fields_of
from rlhf.episode import Episode, Observation
from rlhf.errors import UsageError, suggestion
from rlhf.hooks.interfaces import Connector


def _rewritten(observation: Observation, episode: Episode, change: Callable[[str], str]) -> Observation:
    """Change the prompt's text, or its last message before any prefilled answer. Later observations stay the same."""
    if episode.turn_lengths:
        return observation
    if isinstance(observation, str):
        return change(observation)
    last = max(index for index, message in enumerate(observation) if message["role"] != "assistant")
    changed = observation[last] | {"content": change(observation[last]["content"])}
    return [*observation[:last], changed, *observation[last + 1 :]]


def _column(connector: Connector, name: str, episode: Episode) -> Any:
    if name not in episode.columns:
        raise UsageError(
            f"{episode.origin}: {type(connector).__name__} needs the column '{name}', but there are only "
            f"{list(episode.columns)}.{suggestion(name, episode.columns)} Add it, or fix the connector's entry."
        )
    return episode.columns[name]


def _require(connector: Connector, holds: bool, rule: str) -> None:
    if not holds:
        raise UsageError(f"{connector} is refused: {rule}.")


@dataclass
class PromptTemplate(Connector):
    """`{prompt}` stands for the prompt, and `{name}` for that column."""

    template: str
    rehearse = True

    def __post_init__(self) -> None:
        self._names = set(fields_of(self.template))
        _require(self, bool(self._names), "write {prompt} or {column} for a value, and {{ for a brace")

    def observation(self, observation: Observation, episode: Episode) -> Observation:
        def filled(text: str) -> str:
            columns = {name: _column(self, name, episode) for name in self._names - {"prompt"}}
            if empty := [name for name, value in columns.items() if value is None]:
                raise UsageError(f"{episode.origin}: the template needs '{empty[0]}', which is empty. Fill it in.")
            try:
                return self.template.format_map(columns | {"prompt": text})
            except (ValueError, TypeError) as error:
                raise UsageError(f"{episode.origin}: the template cannot be filled in ({error}). Fix it.") from None

        return _rewritten(observation, episode, filled)


@dataclass
class Truncate(Connector):
    """Keeps so many characters of the prompt's end, and of the beginning of a completion and of a reply's messages."""

    prompt: int | None = None
    completion: int | None = None
    reply: int | None = None
    rehearse = True

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.prompt, self.completion, self.reply) if limit is not None]
        are_counts = all(isinstance(limit, int) and limit > 0 for limit in limits)
        _require(self, bool(limits) and are_counts, "give prompt, completion or reply, as a count of characters")

    def observation(self, observation: Observation, episode: Episode) -> Observation:
        if not episode.turn_lengths or episode.ending:
            return _rewritten(observation, episode, lambda text: text[-(self.prompt or 0) :])
        if isinstance(observation, str):
            return observation[: self.reply]
        return [message | {"content": message["content"][: self.reply]} for message in observation]

    def action(self, text: str, episode: Episode) -> str:
        return text[: self.completion]


@dataclass
class StripReasoning(Connector):
    """Leaves what follows the last `end`. Reasoning that never ends leaves nothing, so it cannot pass for an answer.

    `opened` says that the prompt opens the reasoning by a `start` that is not the chat template's own.
    """

    start: str = "<think>"
    end: str = "</think>"
    opened: bool = False

    def __post_init__(self) -> None:
        _require(self, all(isinstance(mark, str) and mark for mark in (self.start, self.end)), "give start and end")

    def action(self, text: str, episode: Episode) -> str:
        _, closed, answer = text.rpartition(self.end)
        if self.opened and not closed:
            return ""
        answer = answer.partition(self.start)[0]
        return answer.lstrip() if closed else answer


@dataclass
class ClipReward(Connector):
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        self._low = -math.inf if self.low is None else float(self.low)
        self._high = math.inf if self.high is None else float(self.high)
        _require(self, self._low < self._high and (self.low, self.high) != (None, None), "give low, or a high above it")

    def reward(self, reward: float, episode: Episode) -> float:
        return min(max(reward, self._low), self._high)


@dataclass
class LengthPenalty(Connector):
    """Takes `per_token` off for each token of the completion beyond the first `free_tokens`."""

    per_token: float
    free_tokens: int = 0

    def __post_init__(self) -> None:
        self.per_token = float(self.per_token)  # YAML reads 1e-3 as text
        _require(self, math.isfinite(self.per_token) and self.free_tokens >= 0, "give a number, and a count of tokens")

    def reward(self, reward: float, episode: Episode) -> float:
        return reward - self.per_token * max(sum(episode.is_action) - self.free_tokens, 0)


@dataclass
class MeanStdFilter(Connector):
    """(x − mean) / std, clipped to ±`clip`, of the reward or of a `column`, over all the training so far."""

    demean: bool = True
    destd: bool = True
    clip: float | None = 10.0
    column: str | None = None
    count: int = field(default=0, init=False)
    mean: float = field(default=0.0, init=False)
    std: float = field(default=0.0, init=False)
    rehearse = True

    def __post_init__(self) -> None:
        self.clip = None if self.clip is None else float(self.clip)
        _require(self, self.clip is None or self.clip > 0, "clip must be above 0, or None")

    def observation(self, observation: Observation, episode: Episode) -> Observation:
        if self.column is None or episode.turn_lengths:
            return observation
        value = _column(self, self.column, episode)
        if not isinstance(value, Real | None):
            raise UsageError(f"{episode.origin}: MeanStdFilter needs a number in '{self.column}', not {value!r:.60}.")
        if value is not None and math.isfinite(value):
            episode.notes[f"unfiltered {self.column}"] = float(value)
            episode.columns[self.column] = self._filtered(float(value))
        return observation

    def reward(self, reward: float, episode: Episode) -> float:
        return self._filtered(reward) if self.column is None else reward

    def update(self, episodes: Sequence[Episode]) -> None:
        """Chan et al.'s merge of two samples, which never subtracts one large sum of squares from another."""
        seen = [e.reward if self.column is None else e.notes.get(f"unfiltered {self.column}") for e in episodes]
        values = np.array([value for value in seen if value is not None and math.isfinite(value)])
        if values.size:
            self.count += values.size
            share = values.size / self.count
            gap = float(values.mean()) - self.mean
            variance = (1 - share) * self.std**2 + share * values.var() + share * (1 - share) * gap * gap
            self.mean += share * gap
            self.std = math.sqrt(variance)

    def _filtered(self, value: float) -> float:
        if self.demean:
            value -= self.mean
        if self.destd and self.std > 1e-13 * abs(self.mean):  # a smaller spread is only rounding error
            value /= self.std
        return value if self.clip is None else min(max(value, -self.clip), self.clip)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "std": self.std}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.mean = state["mean"]
        self.std = state["std"]
