"""The objective adds what all algorithms share: the KL penalty, whitening, the critic's targets and denominators."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms.advantages import gae
from rlhf.algorithms.algorithm import Algorithm
from rlhf.algorithms.distillation import teacher_loss
from rlhf.algorithms.kl import estimated_kl
from rlhf.algorithms.losses import log_ratio
from rlhf.algorithms.statistics import divided_by_spread, whiten
from rlhf.batch import Batch, TaughtBatch
from rlhf.errors import UsageError
from rlhf.utils.isolation import isolated

UNFILLED_HINT = "To read values, set needs_critic. To read reference_log_probs when kl.coef is 0, set needs_reference."


class Objective:
    """`penalised` and `with_advantages` get an iteration's whole batch, from all ranks; `loss` gets any rows."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self.config = algorithm.config

    def penalised(self, batch: Batch, kl_coef: float) -> Batch:
        """Charge each action its sampled log π_old − log π_ref, whose policy gradient is that of the KL."""
        if self.config.kl.placement != "reward" or not kl_coef:
            return batch
        return replace(batch, rewards=batch.rewards - kl_coef * (batch.log_probs - batch.reference_log_probs))

    def with_advantages(self, batch: Batch) -> Batch:
        config = self.config
        mask = batch.mask
        with isolated():
            advantages = self.algorithm.advantages(batch.copy())
        advantages = self._checked(advantages, "advantages", mask.shape[:1], mask.shape)
        if advantages.ndim == 1:
            if config.whiten_advantages:
                advantages = divided_by_spread(advantages - advantages.mean(), advantages)
            advantages = advantages[:, None]
        elif config.whiten_advantages and advantages[mask].isfinite().all():
            advantages = whiten(advantages, mask)
        batch = replace(batch, advantages=torch.where(mask, advantages.detach().float(), 0))
        if not batch.advantages.isfinite().all():
            raise UsageError(
                f"{type(self.algorithm).__name__}.advantages returned a number that is not finite. Allow for a group "
                "of one, and for equal rewards. " + UNFILLED_HINT
            )
        if not self.algorithm.needs_critic:
            return batch
        return replace(batch, returns=batch.values + gae(batch.rewards, batch.values, mask, config.gamma, config.lam))

    def loss(self, log_probs: Tensor, batch: Batch, kl_coef: float, top_log_probs: Tensor | None = None) -> Tensor:
        """Log-probs [B, A] → the per-token loss [B, A], with the KL penalty if that is placed in the loss.

        `top_log_probs` [B, A, K] are the policy's for a teacher's likeliest tokens.
        """
        loss = self._checked(self.algorithm.loss(log_probs, batch), "loss", batch.mask.shape)
        if log_probs.requires_grad and not loss.requires_grad:
            raise UsageError(
                f"{type(self.algorithm).__name__}.loss has no gradient. Compute it from its argument log_probs: "
                "batch.log_probs are those that were sampled."
            )
        if self._reads_unfilled_field(loss, log_probs, batch):
            raise UsageError(f"{type(self.algorithm).__name__}.loss is not finite. {UNFILLED_HINT}")
        if isinstance(batch, TaughtBatch) and top_log_probs is not None:
            return loss + (kl_coef if self.config.has_reward else 1) * teacher_loss(log_probs, top_log_probs, batch)
        if self.config.kl.placement != "loss" or not kl_coef:
            return loss
        # Without the ratio, the estimate's gradient would be that of KL(π_ref ‖ π), the other way round.
        ratio = log_ratio(log_probs, batch.log_probs).exp()
        return loss + kl_coef * ratio * estimated_kl(log_probs, batch.reference_log_probs)

    def _reads_unfilled_field(self, loss: Tensor, log_probs: Tensor, batch: Batch) -> bool:
        """Whether a user's loss is NaN because it reads a field that was never filled in.

        Any other loss that is not finite only makes the optimiser skip its step.
        """
        if type(self.algorithm).loss is Algorithm.loss or not loss[batch.mask].isnan().all():
            return False
        filled = {name: getattr(batch, name).nan_to_num() for name in ("values", "reference_log_probs")}
        return bool(self.algorithm.loss(log_probs, replace(batch, **filled))[batch.mask].isfinite().any())

    def weights(self, batch: Batch, episodes: int, actions: int) -> Tensor:
        """[B, 1]: what each row's losses count for in a minibatch of so many episodes and trained actions."""
        lengths = batch.mask.sum(1, keepdim=True)
        denominators = {
            "token_mean": actions,
            "sequence_mean": episodes * lengths,
            "sequence_sum": episodes,
            "constant": episodes * self.config.max_new_tokens,
        }
        return torch.ones_like(lengths) / denominators[self.config.loss_aggregation]

    def _checked(self, result: Any, method: str, *shapes: torch.Size) -> Tensor:
        if not isinstance(result, Tensor) or result.shape not in shapes:
            description = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.60}"
            raise UsageError(
                f"{type(self.algorithm).__name__}.{method} returned {description}. "
                f"Make it return a tensor of the shape {' or '.join(str(list(shape)) for shape in shapes)}."
            )
        return result if result.is_floating_point() else result.float()
