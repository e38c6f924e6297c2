from typing import Literal

from pydantic import Field

from rlhf.settings import Settings


class KLSettings(Settings):
    coef: float = Field(default=0.05, ge=0)
    """Reward given up for each nat of KL from the starting model. With `kl.target`, its first value."""
    target: float | None = Field(default=None, gt=0)
    """KL in nats per sequence. If set, the coefficient adapts to hold the KL there."""
    horizon: int = Field(default=128, gt=0)
    """The adaptive coefficient changes by at most about 20% in this many episodes."""
    placement: Literal["reward", "loss"] = "reward"
    """Whether the penalty is part of each token's reward, or a term of the loss."""
    early_stop: float | None = Field(default=None, gt=0)
    """End an iteration's updates once the policy is this many nats per token from the one that sampled."""


class AlgorithmSettings(Settings):
    algorithm: Literal["ppo"] = "ppo"
    """The learning algorithm."""
    cliprange: float = Field(default=0.2, gt=0)
    """PPO's ε: a token's probability ratio gains nothing outside 1 ± ε."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount for each token."""
    lam: float = Field(default=0.95, ge=0, le=1)
    """GAE's λ: 1 trusts the rewards that followed, and 0 the critic."""
    whiten_advantages: bool = True
    """Give the advantages mean 0 and variance 1, over all the actions of an iteration."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """The weight of the entropy bonus in the loss."""
    kl: KLSettings = Field(default_factory=KLSettings)
