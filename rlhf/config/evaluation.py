from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rlhf.config.base import MayChange, Settings, as_list
from rlhf.config.hooks import HookEntries
from rlhf.config.rewards import RewardEntries

MetricNames = Annotated[list[str], BeforeValidator(as_list)]


def _count_or_auto(value: Any) -> Any:
    if value not in (None, "auto") and not (str(value).isdecimal() and int(value) > 0):
        raise ValueError(f"evaluation.duration cannot be {value!r:.60}. Give a count above 0, or auto")
    return value


class EvaluationSettings(Settings):
    every: MayChange[int] = Field(default=20, ge=0)
    """Evaluate every N iterations, and before the first and after the last. 0: never."""
    duration: Annotated[int | Literal["auto"] | None, BeforeValidator(_count_or_auto)] = None
    """So many `unit`s of each held-out set, or `auto`: as long as a training step. By default, each prompt once."""
    unit: Literal["episodes", "tokens"] = "episodes"
    """What `duration` counts. Tokens are those of the completions."""
    samples: int = Field(default=1, gt=0)
    """Without a `duration`, play each prompt this many times."""
    parallel: MayChange[bool] = False
    """Evaluate in worker processes, while the training goes on."""
    workers: MayChange[int | None] = Field(default=None, gt=0)
    """Worker processes. By default one for each of `devices`, else one if `parallel`, else none."""
    devices: MayChange[MetricNames] = Field(default_factory=list)
    """The workers take these in turn, such as `["cuda:6", "cuda:7"]`. By default, the first training process's."""
    greedy: bool = False
    """Take the likeliest token instead of sampling."""
    temperature: float | None = Field(default=None, gt=0)
    """By default, the training's."""
    max_new_tokens: int | None = Field(default=None, gt=0)
    """By default, the training's."""
    judges: RewardEntries = Field(default_factory=list)
    """Rewards that are only measured, in the forms that `reward` takes."""
    evaluators: MayChange[HookEntries] = Field(default_factory=list)
    """Functions that can generate and score, and return figures of their own."""
    built_in: bool = True
    """Play the held-out prompts. With false, only the `evaluators` run."""
    by: MayChange[MetricNames] = Field(default_factory=list)
    """Columns of the held-out data, for each of whose values the reward is reported apart."""
    pass_score: MayChange[float | None] = None
    """The score that passes, for pass@k. By default 1, and pass@k is then reported only for repeated prompts."""

    @property
    def worker_count(self) -> int:
        return self.workers or len(self.devices) or int(self.parallel)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.greedy and self.temperature is not None:
            raise ValueError("evaluation.greedy and evaluation.temperature are both set. Unset one")
        if self.samples > 1 and (self.duration is not None or self.greedy):
            other = "greedy, under which they are all alike" if self.greedy else "duration, which also sets the count"
            raise ValueError(f"evaluation.samples cannot be set with evaluation.{other}. Unset one")
        if self.unit == "tokens" and self.duration is None:
            raise ValueError("evaluation.unit is 'tokens', but nothing says how many. Set evaluation.duration")
        if not self.built_in and not self.evaluators:
            raise ValueError("evaluation.built_in is false, and nothing takes its place. Set evaluation.evaluators")
        if not self.built_in and (self.judges or self.by):
            raise ValueError("evaluation.judges and evaluation.by need the built-in evaluation. Set built_in to true")
        if any(judge.weight != 1 for judge in self.judges):
            raise ValueError("A judge has a weight, but each is reported by itself. Remove it")
        return self
