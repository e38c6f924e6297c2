from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlhf.config.base import Settings, as_entry
from rlhf.config.hooks import HookEntry
from rlhf.errors import suggestion
from rlhf.utils.specs import is_spec

BUILT_IN = ("ppo", "grpo", "rloo")


class KLSettings(Settings):
    coef: float = Field(default=0.05, ge=0)
    """Reward given up for each nat of KL from the starting model. With `kl.target`, its first value."""
    target: float | None = Field(default=None, gt=0)
    """KL in nats per sequence. If set, the coefficient adapts to hold the KL there."""
    horizon: int = Field(default=128, gt=0)
    """The adaptive coefficient changes by at most about 20% in this many episodes."""
    placement: Literal["reward", "loss", None] = None
    """Whether the penalty is part of each token's reward, or a term of the loss. By default, the algorithm's own."""
    early_stop: float | None = Field(default=None, gt=0)
    """End an iteration's updates once the policy is this many nats per token from the one that sampled."""


def _name_or_entry(value: Any) -> Any:
    if not isinstance(value, str) or is_spec(value):
        return HookEntry.model_validate(as_entry(value))
    if value.lower() not in BUILT_IN:
        raise ValueError(
            f"There is no algorithm {value!r:.60}.{suggestion(value.lower(), BUILT_IN)} "
            f"Give {', '.join(BUILT_IN)}, or your own as file.py:Class. DAPO, GSPO and Dr. GRPO are settings of grpo"
        )
    return value.lower()


class AlgorithmSettings(Settings):
    algorithm: Annotated[Any, BeforeValidator(_name_or_entry)] = "ppo"
    """`ppo`, `grpo`, `rloo`, or your own `rlhf.Algorithm`: an object, a class, a spec, or `{spec, kwargs}`."""
    cliprange: float = Field(default=0.2, gt=0)
    """ε: a probability ratio gains nothing outside 1 ± ε."""
    cliprange_high: float | None = Field(default=None, gt=0)
    """Another ε for the upper end."""
    importance_sampling_level: Literal["token", "sequence", "product", None] = None
    """Each token's own ratio, their geometric mean, or their product. By default, the algorithm's own."""
    loss_aggregation: Literal["token_mean", "sequence_mean", "sequence_sum", "constant", None] = None
    """How the tokens' losses become one. By default, the algorithm's own."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """GRPO divides its advantages by the standard deviation of these rewards."""
    whiten_advantages: bool | None = None
    """Give an iteration's advantages mean 0 and variance 1. By default, only PPO does."""
    mask_truncated_completions: bool = False
    """Leave episodes that were cut off out of the loss. They still count in their group's baseline."""
    resample_rounds: int = Field(default=0, ge=0)
    """Up to this many times in an iteration, groups whose rewards are all equal give way to other prompts."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """PPO's discount for each token."""
    lam: float = Field(default=0.95, ge=0, le=1)
    """GAE's λ: 1 trusts the rewards that followed, and 0 the critic."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """The weight of the entropy bonus in the loss."""
    kl: KLSettings = Field(default_factory=KLSettings)

    @property
    def clip_ranges(self) -> tuple[float, float]:
        return self.cliprange, self.cliprange_high or self.cliprange
