"""An episode, and the records that each stage of a rollout makes of it. This is the glossary of the package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, NamedTuple

from rlhf.redaction import redacted

Message = dict[str, Any]
Observation = str | list[Message]
# `truncated`: by the environment, or for lack of turns or room. `failure`: the environment's or a tool's.
# `budget`: an evaluation's tokens ran out.
Ending = Literal["stop_token", "stop_string", "length", "truncated", "failure", "budget"]

ENVIRONMENT = "environment"  # the name of the sum of its rewards, among those of the other rewards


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", redacted(self.cause))


class Span(NamedTuple):
    """A part of a score that belongs to a part of the text."""

    reward: str  # the name of the one that gave it
    place: int | str  # how many characters of the completion it ends after, or its own text
    score: float


class ToolError(NamedTuple):
    text: str  # as the policy read it
    is_crash: bool  # the tool raised it. Otherwise the call was malformed


@dataclass
class Dialogue:
    """What an environment or tools add to an episode. The messages are as they were before any connector."""

    opening: Observation = ""
    messages: list[Message] = field(default_factory=list)  # from the policy's first turn to its last
    last_reply: list[Message] = field(default_factory=list)  # which the policy never reads
    is_unfinished: bool = False  # the dialogue was cut off, and not only its last turn
    tool_calls: int = 0
    tool_errors: list[ToolError] = field(default_factory=list)
    step_rewards: dict[int, float] = field(default_factory=dict)  # a turn's last action → the environment's reward
    parts: dict[str, float] = field(default_factory=dict)  # the sum of those rewards, and the numbers in `info`
    failure: Failure | None = None


class Scores(NamedTuple):
    """What the rewards make of an episode. Once it is scored, exactly one of `score` and `failure` is set."""

    score: float | None = None  # the raw weighted sum of the rewards
    failure: Failure | None = None
    parts: Mapping[str, float] = {}  # each reward's own score, by name
    reward: float | None = None  # what a valid episode is trained on: the score after penalty and connectors
    spans: Sequence[Span] = ()
    credits: Mapping[int, float] = {}  # action → the part of the score that falls on it
    judges: Mapping[str, float | Failure] = {}  # each judge's score, by name


class TokenStats(NamedTuple):
    """Each has a number for each action. μ sampled it, π_old is the learner's policy now, and π_ref the reference."""

    sampled_log_probs: Sequence[float] = ()  # log μ
    log_probs: Sequence[float] = ()  # log π_old
    entropies: Sequence[float] = ()  # of π_old
    reference_log_probs: Sequence[float] = ()  # log π_ref. Without a reference, this and `kls` are empty
    kls: Sequence[float] = ()  # KL(π_old ‖ π_ref)
    top_tokens: Sequence[Sequence[int]] = ()  # a teacher's likeliest tokens. Without one, the last two are empty
    top_log_probs: Sequence[Sequence[float]] = ()


@dataclass
class Episode:
    """One attempt at one prompt. An action is a token that the policy chose; any other token it only read.

    The environment writes all but the last two fields. Those are records that the later stages return, and only
    rollout/runner.py attaches them.
    """

    id: EpisodeId
    prompt_index: int  # its row in the environment's data set
    group: int  # shared by the episodes of one iteration that were given the same prompt
    tokens: list[int]
    is_action: list[bool]  # one for each token
    ending: Ending | None = None  # None while it runs
    completion: str = ""  # the newest turn, as the connectors have left it, like `observations` and `columns`
    raw_completion: str = ""
    observations: list[Observation] = field(default_factory=list)  # the prompt, each reply, and at last the whole
    columns: dict[str, Any] = field(default_factory=dict)
    origin: str = ""  # where its row stands, for error messages
    notes: dict[str, Any] = field(default_factory=dict)  # for connectors and callbacks to keep things in
    turn_lengths: list[int] = field(default_factory=list)  # the actions in each finished turn
    dialogue: Dialogue = field(default_factory=Dialogue)

    scores: Scores = field(default_factory=Scores)
    stats: TokenStats = field(default_factory=TokenStats)

    @property
    def score(self) -> float | None:
        return self.scores.score

    @property
    def reward(self) -> float | None:
        return self.scores.reward

    @property
    def failure(self) -> Failure | None:
        return self.scores.failure or self.dialogue.failure

    @property
    def parts(self) -> Mapping[str, float]:
        """Before the scoring, these are the environment's so far."""
        return self.scores.parts or ({} if self.failure else self.dialogue.parts)

    @property
    def messages(self) -> list[Message]:
        return self.dialogue.messages

    @property
    def prompt(self) -> Observation:
        return self.observations[0]

    @property
    def truncated(self) -> bool:
        return self.ending in ("length", "truncated")

    @property
    def action_positions(self) -> list[int]:
        return [position for position, chosen in enumerate(self.is_action) if chosen]

    @property
    def actions(self) -> list[int]:
        return list(compress(self.tokens, self.is_action))
