"""What a rollout runs on."""

from dataclasses import dataclass

from rlhf.env.connected import ConnectedEnv
from rlhf.inference.engine import UNCUT, Cut, Engine
from rlhf.models.policy import Policy
from rlhf.models.reference import Reference
from rlhf.rewards.scorer import Scorer


@dataclass(frozen=True)
class RolloutSpec:
    env: ConnectedEnv
    policy: Policy
    engine: Engine
    reference: Reference | None  # without one, there is no KL
    seed: int
    temperature: float | None  # None is greedy, and its log-probs are those of temperature 1
    scorer: Scorer | None = None  # without one, episodes are only sampled
    judges: Scorer | None = None
    cut: Cut = UNCUT
