"""PPO: its advantages and its per-token loss. The learner owns the rest, denominators included."""

from dataclasses import replace

from torch import Tensor

from rlhf.algorithms.advantages import gae, mean_of_the_others, on_last_action, rewards_to_go
from rlhf.algorithms.kl import estimated_kl
from rlhf.algorithms.losses import clipped_policy_loss
from rlhf.algorithms.settings import AlgorithmSettings
from rlhf.algorithms.statistics import whiten
from rlhf.batch import Batch


class PPO:
    """`penalised` and `with_advantages` get an iteration's whole batch, from all processes; `loss` gets any rows."""

    def __init__(self, settings: AlgorithmSettings) -> None:
        self.settings = settings

    def penalised(self, batch: Batch, kl_coef: float) -> Batch:
        """Charge each action its sampled log π_old − log π_ref, whose policy gradient is that of the KL."""
        if self.settings.kl.placement != "reward":
            return batch
        return replace(batch, rewards=batch.rewards - kl_coef * (batch.log_probs - batch.reference_log_probs))

    def with_advantages(self, batch: Batch) -> Batch:
        gamma, lam = self.settings.gamma, self.settings.lam
        returns = batch.values + gae(batch.rewards, batch.values, batch.mask, gamma, lam)
        # The other episodes of a group show how far the critic misjudges their prompt. That is no merit of this one.
        surprise = rewards_to_go(batch.rewards, batch.mask, gamma)[:, 0] - batch.values[:, 0]
        baseline = on_last_action(mean_of_the_others(surprise, batch.groups), batch.mask)
        advantages = gae(batch.rewards - baseline, batch.values, batch.mask, gamma, lam)
        if self.settings.whiten_advantages:
            advantages = whiten(advantages, batch.mask)
        return replace(batch, advantages=advantages, returns=returns)

    def loss(self, log_probs: Tensor, batch: Batch, kl_coef: float) -> Tensor:
        """[B, A] → [B, A]"""
        loss = clipped_policy_loss(log_probs, batch.log_probs, batch.advantages, self.settings.cliprange)
        if self.settings.kl.placement == "loss":
            loss = loss + kl_coef * estimated_kl(log_probs, batch.reference_log_probs)
        return loss
