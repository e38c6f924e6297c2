"""Held-out episodes, and what is measured of them."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from rlhf.episode import Episode, Failure, Prompt
from rlhf.metrics.regressions import PART
from rlhf.rewards.scorer import NONE_APPLIES


class Trial(NamedTuple):
    held_out: str  # the set's name
    prompt: Prompt  # as it stands in the data
    episode: Episode
    has_environment: bool = False

    @property
    def row(self) -> str:
        return f"{self.held_out}/{self.episode.prompt_index}"

    @property
    def cluster(self) -> str:
        """Copies of a prompt are one prompt, unless an environment may have made different tasks of them."""
        if self.has_environment:
            return self.row
        content = self.prompt.content
        return content if isinstance(content, str) else json.dumps(content, default=str)

    def outcome(self, measure: str) -> float | Failure | None:
        """None where the measure does not apply."""
        episode = self.episode
        if measure == "reward":
            found: float | Failure | None = episode.failure or episode.score
        elif measure.startswith(PART):
            found = episode.parts.get(measure.removeprefix(PART), episode.failure)
        elif episode.ending == "failure":  # no judge was asked
            found = episode.failure
        else:
            found = episode.scores.judges.get(measure.removeprefix("judge/"))
        return None if found == NONE_APPLIES else found

    def score(self, measure: str) -> float | None:
        found = self.outcome(measure)
        return None if isinstance(found, Failure) else found


class MetricNames(NamedTuple):
    rewards: Sequence[str] = ()
    judges: Sequence[str] = ()
    weights: Sequence[float] = ()  # of the rewards

    @property
    def parts(self) -> dict[str, float]:
        """Each reward's measure → its weight. A lone reward is the total."""
        if len(self.rewards) < 2:
            return {}
        return {PART + name: weight for name, weight in zip(self.rewards, self.weights, strict=True)}

    @property
    def measures(self) -> list[str]:
        return ["reward", *self.parts, *(f"judge/{name}" for name in self.judges)]
