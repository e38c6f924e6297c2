"""A trial is a held-out episode with its prompt. A measure is what is scored of it: the reward, a part or a judge."""

import json
from collections.abc import Callable, Sequence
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
        """The measure's score or its failure, or None where the measure does not apply."""
        episode = self.episode
        if measure == "reward":
            outcome: float | Failure | None = episode.failure or episode.score
        elif measure.startswith(PART):
            outcome = episode.parts.get(measure.removeprefix(PART), episode.failure)
        elif episode.ending == "failure":  # no judge was asked
            outcome = episode.failure
        else:
            outcome = episode.scores.judges.get(measure.removeprefix("judge/"))
        return None if outcome == NONE_APPLIES else outcome

    def score(self, measure: str) -> float | None:
        outcome = self.outcome(measure)
        return None if isinstance(outcome, Failure) else outcome

    def is_blamed(self, measure: str) -> bool:
        """Whether the measure has a failure that the policy may have caused."""
        outcome = self.outcome(measure)
        return isinstance(outcome, Failure) and not outcome.blameless


def valid_scores(trials: Sequence[Trial], measure: str) -> list[float]:
    return [score for trial in trials if (score := trial.score(measure)) is not None]


def count_blamed(trials: Sequence[Trial], measure: str) -> int:
    return sum(trial.is_blamed(measure) for trial in trials)


def grouped(trials: Sequence[Trial], key: Callable[[Trial], str]) -> dict[str, list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(key(trial), []).append(trial)
    return groups


class MetricNames(NamedTuple):
    """The names of a run's rewards and judges, from which the keys of their metrics are made."""

    rewards: Sequence[str] = ()
    judges: Sequence[str] = ()
    weights: Sequence[float] = ()  # of the rewards

    @property
    def parts(self) -> dict[str, float]:
        """Each reward's measure → its weight. A lone reward is the total, and has no part."""
        if len(self.rewards) < 2:
            return {}
        return {PART + name: weight for name, weight in zip(self.rewards, self.weights, strict=True)}

    @property
    def measures(self) -> list[str]:
        return ["reward", *self.parts, *(f"judge/{name}" for name in self.judges)]
