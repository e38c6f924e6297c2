"""A batch with advantages → optimiser steps. Every process holds the whole batch, and computes a share of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.kl import estimated_kl
from rlhf.algorithms.losses import clipped_value_loss, importance_ratio, log_ratio
from rlhf.algorithms.objective import Objective
from rlhf.algorithms.statistics import explained_variance, masked_sum
from rlhf.batch import Batch, balanced_shares, grouped_shares
from rlhf.config.tree import Config
from rlhf.metrics.summary import Metrics, mean
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.optim.gradient_accumulation import GradientAccumulator
from rlhf.optim.optimizer import Norms, Optimizer, lr_factor
from rlhf.utils.seeding import Stream, generator

MEANS = ("policy/loss", "policy/approx_kl", "policy/clip_fraction", "critic/loss")
MEASURED = (*MEANS, "policy/ratio_error")


@dataclass
class Update:
    """An iteration's update, as far as it has got. A checkpoint holds it, so a run can stop between any two steps."""

    batch: Batch | None  # None if no episode is fit to train on
    measured: list[list[float]] = field(default_factory=list)  # for each minibatch, the figures in MEASURED
    steps: list[Norms | None] = field(default_factory=list)  # None for a skipped one

    @property
    def stopped_early(self) -> bool:
        return len(self.measured) > len(self.steps)


class Learner:
    """`begin`, then `take_steps` until it returns, then `finish`."""

    def __init__(self, policy: TrainablePolicy, objective: Objective, config: Config) -> None:
        self.module, self.runtime, self.objective, self.config = policy.module, policy.runtime, objective, config
        self.optimizer = Optimizer(self.module, config.max_grad_norm, self.runtime, config.critic.learning_rate or 0)
        self.passes = GradientAccumulator(self.module, self.optimizer)
        self.policy_steps, self.has_moved = 0, False
        self.update: Update | None = None

    def begin(self, batch: Batch | None) -> None:
        self.update = Update(batch)

    def kl_price(self, kl_coef: float) -> float:
        """Until the policy moves, its log-ratio is mere rounding, which whitening or Adam would blow up."""
        steps = self.update.steps if self.update else []
        return kl_coef if self.has_moved or any(norms and norms.policy for norms in steps) else 0

    def take_steps(self, iteration: int, kl_coef: float) -> None:
        """Collective: those that remain."""
        update, rate, limit = cast(Update, self.update), self._policy_rate(iteration), self.config.kl.early_stop
        if update.batch is None or update.stopped_early:
            return
        for rows in islice(self._minibatches(update.batch, iteration), len(update.steps), None):
            try:
                self.optimizer.discard_gradients()  # a loaded model may come with some
                figures = self.backward(update.batch, rows, self.kl_price(kl_coef), rate is not None)
                update.measured.append(figures)
                if update.steps and limit is not None and figures[MEASURED.index("policy/approx_kl")] > limit:
                    break
                update.steps.append(self.optimizer.step(rate))
            finally:
                self.optimizer.discard_gradients()

    def finish(self, iteration: int) -> Metrics:
        update, rate, self.update = cast(Update, self.update), self._policy_rate(iteration), None
        batch, taken = update.batch, [norms for norms in update.steps if norms is not None]
        measured = [dict(zip(MEASURED, figures, strict=True)) for figures in update.measured]
        self.policy_steps += len(taken) if rate is not None else 0
        self.has_moved |= any(norms.policy for norms in taken)
        metrics: Metrics = {
            **{key: mean(figures[key] for figures in measured) for key in MEANS},
            "policy/ratio_error": measured[0]["policy/ratio_error"] if measured else None,
            "policy/grad_norm": mean(norms.policy for norms in taken if norms.policy is not None),
            "policy/learning_rate": rate or 0.0,
            "critic/grad_norm": mean(norms.critic for norms in taken),
            "critic/explained_variance": explained_variance(batch.values, batch.returns, batch.mask) if batch else None,
            "update/steps": len(taken),
            "update/skipped": len(update.steps) - len(taken),
        }
        has_critic = self.module.value_head is not None
        return {key: value for key, value in metrics.items() if has_critic or not key.startswith("critic/")}

    def _policy_rate(self, iteration: int) -> float | None:
        """None during the critic's warm-up."""
        config, waited = self.config, self.config.critic.warmup
        if iteration <= waited:
            return None
        return cast(float, config.learning_rate) * lr_factor(
            config.lr_scheduler_type, config.warmup_iterations, iteration - 1 - waited, config.iterations - waited
        )

    def _minibatches(self, batch: Batch, iteration: int) -> Iterator[list[int]]:
        for epoch in range(self.config.update_epochs):
            order = generator(self.config.seed, Stream.MINIBATCHES, iteration, epoch).permutation(len(batch))
            parts = (rows.tolist() for rows in np.array_split(order, self.config.minibatches))
            yield from (rows for rows in parts if self._trained(batch, rows))

    def _trained(self, batch: Batch, rows: list[int]) -> list[int]:
        return [row for row in rows if not (self.config.mask_truncated_completions and batch.truncated[row])]

    def _shares(self, batch: Batch, rows: list[int]) -> list[list[int]]:
        """Each process's rows. Only a packed pass gains from a group that stays together."""
        if all(trunk.packs for trunk in (self.module.actor, self.module.critic) if trunk is not None):
            return grouped_shares(batch.whole_tokens(), batch.groups.tolist(), rows, self.runtime.size)
        return balanced_shares(batch.lengths.tolist(), rows, self.runtime.size)

    def backward(self, batch: Batch, rows: list[int], kl_coef: float, train_actor: bool) -> list[float]:
        """Collective: add this process's part of the minibatch's gradient. Returns each mean in MEASURED."""
        runtime = self.runtime
        trained = self._trained(batch, rows)
        actions = int(batch.mask[trained].sum())  # of all processes: an action weighs the same, wherever it runs
        budget = runtime.pass_tokens(self.config.micro_batch_tokens)
        plans = [self.module.micro_batches(batch, budget, share) for share in self._shares(batch, trained)]

        def loss(own: list[int]) -> tuple[Tensor, Tensor]:
            part = batch.select(own, runtime.device)
            return self._loss(part, kl_coef, train_actor, actions * self.objective.weights(part, len(rows), actions))

        return self.passes.backward(plans, loss, actions)

    def _loss(
        self, batch: Batch, kl_coef: float, train_actor: bool, weights: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The loss and each figure in MEASURED, summed over the actions. `weights` [B, 1] are for the algorithm's."""
        config, head, (low, high) = self.config, self.module.value_head, self.config.clip_ranges
        with self.runtime.autocast():
            log_probs, entropies, values, router_losses = self.module(batch, train_actor, config.entropy_coef > 0)
        policy_loss = weights * self.objective.loss(log_probs, batch, kl_coef) - config.entropy_coef * entropies
        value_loss = torch.zeros_like(values)
        if head is not None:
            now, before, targets = (tensor / head.scale for tensor in (values, batch.values, batch.returns))
            value_loss = clipped_value_loss(now, before, targets, config.critic.cliprange)
        with torch.no_grad():
            level, drift = cast(str, config.importance_sampling_level), log_ratio(log_probs, batch.log_probs)
            ratio = importance_ratio(log_probs, batch.log_probs, batch.mask, level)
            clipped = ((ratio < 1 - low) | (ratio > 1 + high)).float()
            figures = (policy_loss, estimated_kl(batch.log_probs, log_probs), clipped, value_loss, drift.abs())
            sums = torch.stack([masked_sum(figure, batch.mask) for figure in figures])
        return masked_sum(policy_loss + value_loss + router_losses, batch.mask), sums

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"policy_steps": self.policy_steps, "has_moved": self.has_moved, "update": None}
        if update := self.update:
            state["update"] = {
                "batch": update.batch and vars(update.batch.copy()),
                "measured": torch.tensor(update.measured, dtype=torch.float64),  # JSON has no NaN
                "steps": update.steps,
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy_steps, self.has_moved = state["policy_steps"], state["has_moved"]
        if update := state["update"]:
            if batch := update["batch"]:
                # A checkpoint without `truncated` is of a run that never read it.
                batch = Batch(**{"truncated": torch.zeros(len(batch["tokens"]), dtype=torch.bool)} | batch).copy()
            steps = [norms and Norms(*norms) for norms in update["steps"]]
            self.update = Update(batch, update["measured"].tolist(), steps)
