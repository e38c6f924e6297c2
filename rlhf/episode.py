"""The glossary: what is asked, what happens, and how it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Message = dict[str, Any]
Observation = str | list[Message]
Ending = Literal["stop_token", "stop_string", "length", "budget"]  # the last: an evaluation's tokens ran out


@dataclass(frozen=True)
class Prompt:
    content: Observation
    columns: Mapping[str, Any] = field(default_factory=dict)  # the rest of its row, for the reward
    origin: str = ""  # where it stands, for error messages


class EpisodeId(NamedTuple):
    """With the seed, this fixes an episode's randomness, whichever process or batch it runs in."""

    stream: int = 0
    iteration: int = 0
    number: int = 0


@dataclass(frozen=True)
class Failure:
    """Why an episode has no score."""

    cause: str
    blameless: bool = False  # the completion cannot be the cause: a server is down, or no reward applies


@dataclass
class Episode:
    """One attempt at one prompt. An action is a token that the policy chose; any other token it only read."""

    id: EpisodeId
    prompt_index: int  # its row in the environment's data set
    group: int  # shared by the episodes of one iteration that were given the same prompt
    tokens: list[int]
    is_action: list[bool]  # one for each token
    ending: Ending | None = None  # None while it runs
    completion: str = ""  # as the connectors have left it, like `observations`, `columns` and `reward`
    raw_completion: str = ""
    observations: list[Observation] = field(default_factory=list)  # the prompt and, at the end, the whole text
    columns: dict[str, Any] = field(default_factory=dict)
    origin: str = ""  # where its row stands, for error messages
    notes: dict[str, Any] = field(default_factory=dict)  # for connectors and callbacks to keep things in

    # One for each action.
    log_probs: list[float] = field(default_factory=list)  # log π_old, as sampled
    reference_log_probs: list[float] = field(default_factory=list)
    kls: list[float] = field(default_factory=list)  # exact KL(π_old ‖ π_ref) over the vocabulary
    entropies: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # what is trained on, before the KL penalty

    # Once scored, exactly one of `score` and `failure` is set.
    score: float | None = None  # the raw weighted sum of the rewards
    failure: Failure | None = None
    parts: dict[str, float] = field(default_factory=dict)  # each reward's own score, by name
    reward: float | None = None  # what a valid episode is trained on: the score after penalty and connectors
    judged: dict[str, float | Failure] = field(default_factory=dict)  # each judge's score, by name

    @property
    def prompt(self) -> Observation:
        return self.observations[0]

    @property
    def action_positions(self) -> list[int]:
        return [position for position, chosen in enumerate(self.is_action) if chosen]

    @property
    def actions(self) -> list[int]:
        return [self.tokens[position] for position in self.action_positions]
