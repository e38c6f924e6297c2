"""What `rlhf serve-reward` reads in a request, and writes in its answer."""

from concurrent.futures import Future
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, Field, model_validator

from rlhf.episode import Failure, Message
from rlhf.rewards.conventions import Case
from rlhf.rewards.scorer import NONE_APPLIES, WeightedScore

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or a million wrong items would make a million errors


class _Episode(BaseModel):
    prompt: str | Items[Message]
    completion: str
    completion_ids: Items[int] = []
    columns: dict[str, Any] = {}
    messages: Items[Message] = []


class Context(BaseModel, frozen=True):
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
            asked, query = self.prompts[row] if self.prompts else "", self.query[row] if self.query else ""
            labelled = {"label": self.labels[row]} if self.labels else {}
            own = self.episodes[row] if self.episodes else None
            own = own or _Episode(prompt=asked, completion=query.removeprefix(asked), columns=labelled)
            cases.append(Case(own.prompt, own.completion, own.completion_ids, own.columns, asked, query, own.messages))
        return cases


class Job(NamedTuple):
    """A request, or a part of one, that waits to be scored."""

    kind: tuple[Context, tuple[str, ...]]  # with the names of its columns. Jobs of one kind can share a batch
    cases: list[Case]
    result: Future[list[WeightedScore]]


def answer_of(weighted_scores: list[WeightedScore]) -> dict[str, Any]:
    rewards = [None if isinstance(verdict.score, Failure) else verdict.score for verdict in weighted_scores]
    keys = dict.fromkeys(key for verdict in weighted_scores for key in verdict.parts)
    return {
        "rewards": rewards,
        "scores": rewards,
        "extra_logs": {key: [verdict.parts.get(key) for verdict in weighted_scores] for key in keys},
        "dense": [_dense(verdict) for verdict in weighted_scores],
        "failures": [
            vars(v.score) if isinstance(v.score, Failure) and v.score != NONE_APPLIES else None for v in weighted_scores
        ],
    }


def _dense(verdict: WeightedScore) -> dict[str, Any] | None:
    """As a function would return it."""
    if isinstance(verdict.score, Failure) or not verdict.spans:
        return None
    return {
        "score": verdict.score - sum(span.score for span in verdict.spans),
        "spans": [(place, place, score) for _, place, score in verdict.spans if isinstance(place, int)],
        "steps": [(place, score) for _, place, score in verdict.spans if isinstance(place, str)],
    }
