"""The settings of the evaluations that run during training."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rlhf.config.base import MayChange, Settings, as_list
from rlhf.config.hooks import HookEntries
from rlhf.config.rewards import RewardEntries

Strings = Annotated[list[str], BeforeValidator(as_list)]


def _count_or_auto(value: Any) -> Any:
    if value not in (None, "auto") and not (str(value).isdecimal() and int(value) > 0):
        raise ValueError(f"evaluation.duration cannot be {value!r:.60}. Give a count above 0, or auto")
    return value


class EvaluationSettings(Settings):
    every: MayChange[NonNegativeInt] = 20
    """Evaluate every N iterations, and before the first and after the last. 0: never."""
    duration: Annotated[int | Literal["auto"] | None, BeforeValidator(_count_or_auto)] = None
    """How many `unit`s to sample of each held-out set. `auto`: for one training step. By default, each prompt once."""
    unit: Literal["episodes", "tokens"] = "episodes"
    """What `duration` counts. Tokens are those of the completions."""
    samples: PositiveInt = 1
    """Completions for each prompt, if `duration` is not set."""
    parallel: MayChange[bool] = False
    """Evaluate in worker processes, while the training continues."""
    workers: MayChange[PositiveInt | None] = None
    """The number of worker processes. By default one for each of `devices`, else one if `parallel`, else none."""
    devices: MayChange[Strings] = Field(default_factory=list)
    """The workers' devices, assigned round-robin, such as `["cuda:6", "cuda:7"]`. By default, that of rank 0."""
    greedy: bool = False
    """Decode greedily instead of sampling."""
    temperature: PositiveFloat | None = None
    """The sampling temperature in evaluations. By default, `temperature`."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the fewest likeliest tokens whose probabilities add up to this."""
    top_k: NonNegativeInt = 0
    """Sample only from so many of the likeliest tokens. It applies before `top_p`. 0: all."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in an evaluation's completion. By default, `max_new_tokens`."""
    judges: RewardEntries = Field(default_factory=list)
    """Rewards that are reported but never trained on, in the forms that `reward` takes."""
    evaluators: MayChange[HookEntries] = Field(default_factory=list)
    """Your own evaluation functions, which can generate and score, and return metrics."""
    built_in: bool = True
    """Sample and score the held-out prompts. With false, only the `evaluators` run."""
    by: MayChange[Strings] = Field(default_factory=list)
    """Columns of the held-out data. The reward is also reported for each of their values."""
    pass_score: MayChange[float | None] = None
    """The score that counts as a pass in pass@k. If unset it is 1, and only repeated prompts get pass@k."""

    @property
    def worker_count(self) -> int:
        return self.workers or len(self.devices) or int(self.parallel)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        sampling = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_defaults=True)
        if self.greedy and sampling:
            raise ValueError(f"evaluation.greedy and evaluation.{min(sampling)} are both set. Unset one")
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
