"""An algorithm defines its advantages and its per-token loss. The learner owns the rest, denominators included."""

from typing import Any

from torch import Tensor

from rlhf.algorithms.losses import clipped_policy_loss, importance_ratio
from rlhf.batch import Batch
from rlhf.hooks.interfaces import Hook


class Algorithm(Hook):
    """B is episodes, and A actions. What a tensor holds outside `batch.mask` means nothing."""

    needs_critic = False  # whether to fill in `batch.values`
    needs_reference = False  # whether to fill in `batch.reference_log_probs` even when kl.coef is 0

    # What each of these settings is if the user leaves it unset.
    group_size = 1
    kl_placement = "reward"
    whiten_advantages = False
    loss_aggregation = "token_mean"
    importance_sampling_level = "token"

    config: Any  # the run's settings, resolved. It is set before either method is called

    def advantages(self, batch: Batch) -> Tensor:
        """→ [B] or [B, A]. Every rank calls it once an iteration, with the whole batch on the CPU."""
        raise NotImplementedError

    def loss(self, log_probs: Tensor, batch: Batch) -> Tensor:
        """[B, A] → [B, A], for any whole episodes of the batch. By default it is the clipped surrogate."""
        config = self.config
        ratio = importance_ratio(log_probs, batch.log_probs, batch.mask, config.importance_sampling_level)
        loss = clipped_policy_loss(ratio, batch.advantages, *config.clip_ranges)
        if config.importance_sampling_level != "product":
            return loss
        # The actions share one term. Each has its own part of the gradient, and here gets its part of the value.
        return loss - loss.detach() * (1 - 1 / batch.mask.sum(1, keepdim=True))


# The settings whose defaults are an algorithm's to choose.
DECIDED = ("group_size", "kl.placement", "whiten_advantages", "loss_aggregation", "importance_sampling_level")


def defaults_of(algorithm: Algorithm | type[Algorithm]) -> dict[str, Any]:
    return {name: getattr(algorithm, name.replace(".", "_")) for name in DECIDED}
