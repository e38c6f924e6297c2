"""The settings of the RL algorithm and of the KL penalty."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from rlhf.config.base import Settings, Source, as_entry
from rlhf.config.engine import ADDRESS, server_url
from rlhf.config.hooks import HookEntry
from rlhf.errors import suggestion
from rlhf.utils.specs import is_spec

BUILT_IN = ("ppo", "grpo", "rloo", "distill")


class KLSettings(Settings):
    coef: NonNegativeFloat = 0.05
    """The KL penalty for each nat of KL from the reference model. With `kl.target`, its initial value."""
    target: PositiveFloat | None = None
    """The target KL, in nats per sequence. If set, the coefficient adapts to hold the KL there."""
    horizon: PositiveInt = 128
    """The adaptive coefficient changes by at most about 20% in this many episodes."""
    placement: Literal["reward", "loss", None] = None
    """Whether the KL penalty is part of each token's reward, or a term of the loss. The algorithm sets the default."""
    early_stop: PositiveFloat | None = None
    """End an iteration's updates once the KL from the policy that sampled is this many nats per token."""


def _name_or_entry(value: Any) -> Any:
    if not isinstance(value, str) or is_spec(value):
        return HookEntry.model_validate(as_entry(value))
    if value.lower() not in BUILT_IN:
        raise ValueError(
            f"There is no algorithm {value!r:.60}.{suggestion(value.lower(), BUILT_IN)} "
            f"Give {', '.join(BUILT_IN)}, or your own as file.py:Class. DAPO, GSPO and Dr. GRPO are settings of grpo"
        )
    return value.lower()


def _model_or_url(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        raise ValueError("teacher is one model or one URL. For several servers, give that of a load balancer")
    return server_url(value, "teacher") if isinstance(value, str) and ADDRESS.fullmatch(value.strip()) else value


class AlgorithmSettings(Settings):
    algorithm: Annotated[Any, BeforeValidator(_name_or_entry)] = "ppo"
    """`ppo`, `grpo`, `rloo`, `distill`, or your own `rlhf.Algorithm`: an object, class, spec or `{spec, kwargs}`."""
    teacher: Annotated[Source, AfterValidator(_model_or_url)] = None
    """The model that `distill` learns from, in any form that `model` takes, or the URL of a vLLM server."""
    cliprange: PositiveFloat = 0.2
    """The clip range ε: the objective gains nothing from a probability ratio outside 1 ± ε."""
    cliprange_high: PositiveFloat | None = None
    """A separate ε for the upper bound, as in DAPO. By default, `cliprange`."""
    importance_sampling_level: Literal["token", "sequence", "product", None] = None
    """Use each token's probability ratio, their geometric mean, or their product. The algorithm sets the default."""
    loss_aggregation: Literal["token_mean", "sequence_mean", "sequence_sum", "constant", None] = None
    """How the per-token losses are reduced to one. The algorithm sets the default."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whether GRPO divides advantages by the standard deviation of the group's rewards, or of the batch's."""
    whiten_advantages: bool | None = None
    """Normalise an iteration's advantages to mean 0 and variance 1. By default, only PPO does."""
    mask_truncated_completions: bool = False
    """Leave truncated episodes out of the loss. They still count in their group's baseline."""
    resample_rounds: NonNegativeInt = 0
    """Dynamic sampling: up to N times an iteration, replace groups whose rewards are all equal with new prompts."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """PPO's discount factor per token."""
    lam: float = Field(default=0.95, ge=0, le=1)
    """GAE's λ: 1 relies only on the observed rewards, and 0 only on the critic."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus in the loss. Below 0 it is a penalty, which sharpens the policy."""
    kl: KLSettings = KLSettings()

    @property
    def teacher_is_served(self) -> bool:
        return isinstance(self.teacher, str) and bool(ADDRESS.fullmatch(self.teacher))

    @property
    def clip_ranges(self) -> tuple[float, float]:
        return self.cliprange, self.cliprange_high or self.cliprange
