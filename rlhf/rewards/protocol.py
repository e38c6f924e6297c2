"""These are the request and the response of `rlhf serve-reward`."""

from concurrent.futures import Future
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, Field, model_validator

from rlhf.episode import Failure, Message
from rlhf.rewards.conventions import Case
from rlhf.rewards.scorer import NONE_APPLIES, WeightedScore

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # otherwise a million wrong items would make a million errors


class _Episode(BaseModel):
    prompt: str | Items[Message]
    completion: str
    completion_ids: Items[int] = []
    columns: dict[str, Any] = {}
    messages: Items[Message] = []


class Context(BaseModel, frozen=True):
    """What the rewards need to know about the client's run."""

    messages: bool = False
    chat: bool = False
    global_step: int = 0
    max_steps: int = 0


class RewardRequest(BaseModel):
    query: Items[str] = []
    prompts: Items[str] = []
    labels: list[Any] = []
    episodes: Items[_Episode] = []
    context: Context = Context()

    @model_validator(mode="after")
    def _has_one_count(self) -> Self:
        counts = {len(items) for items in (self.query, self.prompts, self.labels, self.episodes) if items}
        if len(counts) != 1 or not (self.query or self.episodes):
            raise ValueError("give 'query' or 'episodes', and as many 'prompts' and 'labels' if any")
        return self

    def cases(self) -> list[Case]:
        cases = []
        for row in range(len(self.query or self.episodes)):
            prompt = self.prompts[row] if self.prompts else ""
            query = self.query[row] if self.query else ""
            if self.episodes:
                episode = self.episodes[row]
            else:  # a client that speaks only OpenRLHF's protocol
                columns = {"label": self.labels[row]} if self.labels else {}
                episode = _Episode(prompt=prompt, completion=query.removeprefix(prompt), columns=columns)
            cases.append(Case(**vars(episode), rendered_prompt=prompt, query=query))
        return cases


JobKind = tuple[Context, tuple[str, ...]]  # a context and column names. Jobs of one kind can share a batch


class Job(NamedTuple):
    """A request, or a part of one, that waits to be scored."""

    kind: JobKind
    cases: list[Case]
    result: Future[list[WeightedScore]]


def response_of(rows: list[WeightedScore]) -> dict[str, Any]:
    rewards = [None if isinstance(row.score, Failure) else row.score for row in rows]
    keys = dict.fromkeys(key for row in rows for key in row.parts)
    return {
        "rewards": rewards,
        "scores": rewards,
        "extra_logs": {key: [row.parts.get(key) for row in rows] for key in keys},
        "dense": list(map(_dense, rows)),
        "failures": [
            vars(score) if isinstance(score, Failure) and score != NONE_APPLIES else None for score, *_ in rows
        ],
    }


def _dense(row: WeightedScore) -> dict[str, Any] | None:
    """The score and its spans, in the form in which a reward function returns a dense reward."""
    if isinstance(row.score, Failure) or not row.spans:
        return None
    return {
        "score": row.score - sum(span.score for span in row.spans),
        "spans": [(location, location, score) for _, location, score in row.spans if isinstance(location, int)],
        "steps": [(location, score) for _, location, score in row.spans if isinstance(location, str)],
    }
