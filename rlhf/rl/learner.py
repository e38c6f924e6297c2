"""The update: from a batch with advantages to optimiser steps.

Every process holds the whole batch, and computes a share of each minibatch's gradient.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.kl import KLController, estimated_kl
from rlhf.algorithms.losses import clipped_value_loss, importance_ratio, log_ratio, sampling_correction
from rlhf.algorithms.objective import Objective
from rlhf.algorithms.statistics import explained_variance, masked_sum
from rlhf.batch import Batch, TaughtBatch
from rlhf.config.tree import Config
from rlhf.metrics.summary import Metrics, mean
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.optim.gradient_accumulation import GradientAccumulator
from rlhf.optim.optimizer import GradNorms, Optimizer, lr_factor
from rlhf.runtime import memory
from rlhf.utils.row_splitting import MicroBatches, balanced_shares, grouped_shares
from rlhf.utils.seeding import Stream, generator

MEANS = ("policy/loss", "policy/approx_kl", "policy/clip_fraction", "critic/loss")
MEASURED = (*MEANS, "policy/ratio_error")


@dataclass
class UpdateProgress:
    """An iteration's update, as far as it has got. A checkpoint holds it, so a run can stop between any two steps."""

    batch: Batch | None  # None if no episode is fit to train on
    measured: list[list[float]] = field(default_factory=list)  # for each minibatch, the metrics in MEASURED
    steps: list[GradNorms | None] = field(default_factory=list)  # the gradient norms of each. None if it was skipped

    @property
    def stopped_early(self) -> bool:
        return len(self.measured) > len(self.steps)

    @property
    def moved_the_policy(self) -> bool:
        return any(norms and norms.policy for norms in self.steps)


class Learner:
    """In each iteration, call `start_update`, then `update`, then `finish_update`."""

    def __init__(
        self, policy: TrainablePolicy, objective: Objective, config: Config, starts_at_reference: bool = True
    ) -> None:
        self.module = policy.module
        self.runtime = policy.runtime
        self.objective = objective
        self.config = config
        self.optimizer = Optimizer(self.module, config, self.runtime, config.critic.learning_rate or 0)
        models = [backbone.model for backbone in (self.module.actor, self.module.critic) if backbone]
        self.accumulator = GradientAccumulator(
            self.module, models, self.optimizer, policy.micro_batch, config.gradient_checkpointing
        )
        self.kl_controller = KLController(config.kl)
        self.policy_steps = 0
        self.has_moved = False
        self._starts_at_reference = starts_at_reference
        self.progress: UpdateProgress | None = None

    @property
    def kl_coef(self) -> float:
        """It is 0 while the policy is its own reference: whitening or Adam would blow up the log-ratio's rounding."""
        has_moved = self.has_moved or (self.progress is not None and self.progress.moved_the_policy)
        return self.kl_controller.coef if has_moved or not self._starts_at_reference else 0

    @property
    def has_batch(self) -> bool:
        return self.progress is not None

    def steps_done(self) -> int | None:
        return len(self.progress.steps) if self.progress else None

    def start_update(self, batch: Batch | None) -> None:
        self.progress = UpdateProgress(batch)

    def update(self, iteration: int) -> Metrics:
        """Collective: take the optimiser steps that remain, and return the metrics of all of them."""
        progress = cast(UpdateProgress, self.progress)
        learning_rate = self._policy_learning_rate(iteration)
        if progress.batch is not None and not progress.stopped_early:
            with memory.advice("update"):
                self._take_steps(progress, progress.batch, iteration, learning_rate)
        return self._metrics(progress, learning_rate)

    def _take_steps(self, progress: UpdateProgress, batch: Batch, iteration: int, learning_rate: float | None) -> None:
        limit = self.config.kl.early_stop
        for rows in islice(self._minibatches(batch, iteration), len(progress.steps), None):
            with self.optimizer.fresh_gradients():
                measured = self.backward(batch, rows, self.kl_coef, train_actor=learning_rate is not None)
                progress.measured.append(measured)
                if progress.steps and limit is not None and measured[MEASURED.index("policy/approx_kl")] > limit:
                    break
                progress.steps.append(self.optimizer.step(learning_rate))

    def finish_update(self, mean_kl: float | None) -> None:
        """Drop the batch. `mean_kl` is its episodes' KL from the reference, to which the coefficient adapts."""
        progress = cast(UpdateProgress, self.progress)
        self.progress = None
        self.policy_steps += sum(norms is not None and norms.policy is not None for norms in progress.steps)
        if progress.moved_the_policy:  # otherwise it could not answer the coefficient's last change
            self.has_moved = True
            if mean_kl is not None:
                self.kl_controller.update(mean_kl, self.config.batch_size)

    def _metrics(self, progress: UpdateProgress, learning_rate: float | None) -> Metrics:
        batch = progress.batch
        taken = [norms for norms in progress.steps if norms is not None]
        measured = [dict(zip(MEASURED, row, strict=True)) for row in progress.measured]
        metrics: Metrics = {
            "kl/coef": self.kl_controller.coef,
            **{key: mean(row[key] for row in measured) for key in MEANS},
            "policy/ratio_error": measured[0]["policy/ratio_error"] if measured else None,
            "policy/grad_norm": mean(norms.policy for norms in taken if norms.policy is not None),
            "policy/learning_rate": learning_rate or 0.0,
            "critic/grad_norm": mean(norms.critic for norms in taken),
            "critic/explained_variance": explained_variance(batch.values, batch.returns, batch.mask) if batch else None,
            "update/steps": len(taken),
            "update/skipped": len(progress.steps) - len(taken),
        }
        has_critic = self.module.value_head is not None
        return {key: value for key, value in metrics.items() if has_critic or not key.startswith("critic/")}

    def _policy_learning_rate(self, iteration: int) -> float | None:
        """None during the critic's warm-up, when the policy is not trained."""
        config = self.config
        waited = config.critic.warmup
        if iteration <= waited:
            return None
        return cast(float, config.learning_rate) * lr_factor(
            config.lr_scheduler_type, config.warmup_iterations, iteration - 1 - waited, config.iterations - waited
        )

    def _minibatches(self, batch: Batch, iteration: int) -> Iterator[list[int]]:
        for epoch in range(self.config.update_epochs):
            order = generator(self.config.seed, Stream.MINIBATCHES, iteration, epoch).permutation(len(batch))
            parts = (rows.tolist() for rows in np.array_split(order, self.config.minibatches))
            yield from (rows for rows in parts if self._unmasked(batch, rows))

    def _unmasked(self, batch: Batch, rows: list[int]) -> list[int]:
        return [row for row in rows if not (self.config.mask_truncated_completions and batch.truncated[row])]

    def _rows_by_rank(self, batch: Batch, rows: list[int]) -> list[list[int]]:
        """Only a packed pass gains from a group that stays on one process."""
        lengths = batch.lengths.tolist()
        if all(backbone.packs for backbone in (self.module.actor, self.module.critic) if backbone is not None):
            return grouped_shares(batch.tokens.numpy(), lengths, batch.groups.tolist(), rows, self.runtime.world_size)
        return balanced_shares(lengths, rows, self.runtime.world_size)

    def backward(self, batch: Batch, rows: list[int], kl_coef: float, train_actor: bool) -> list[float]:
        """Collective: add this process's part of the minibatch's gradient. Returns each mean in MEASURED."""
        unmasked = self._unmasked(batch, rows)
        actions = int(batch.mask[unmasked].sum())  # of all processes: an action weighs the same, wherever it runs
        share = self._rows_by_rank(batch, unmasked)[self.runtime.rank]

        def plan() -> MicroBatches:
            """It looks only at this process's rows, so that its cost does not grow with the number of processes."""
            if not share:
                return []
            own = batch.select(share, torch.device("cpu"))
            planned = self.module.micro_batches(own, self.accumulator.micro_batch.tokens, list(range(len(share))))
            return [[share[index] for index in indices] for indices in planned]

        def micro_batch_loss(micro_batch: list[int]) -> tuple[Tensor, Tensor]:
            part = batch.select(micro_batch, self.runtime.device)
            return self.loss(part, kl_coef, train_actor, actions * self.objective.weights(part, len(rows), actions))

        shortest = unmasked[int(batch.lengths[unmasked].argmin())]
        with self.module.actor.in_one_step(self.runtime.sharded):
            return self.accumulator.backward(plan, micro_batch_loss, actions, shortest)

    def loss(
        self, batch: Batch, kl_coef: float, train_actor: bool, weights: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The loss and each metric in MEASURED, summed over the actions. `weights` [B, 1] are for the algorithm's."""
        config = self.config
        head = self.module.value_head
        with self.runtime.autocast():
            predictions = self.module(batch, train_actor, config.entropy_coef != 0)
        log_probs, entropies, values, router_losses, top_log_probs = predictions
        weights = weights * sampling_correction(batch.log_probs, batch.sampled_log_probs)
        policy_loss = weights * self.objective.loss(log_probs, batch, kl_coef, top_log_probs)
        policy_loss = policy_loss - config.entropy_coef * entropies
        value_loss = torch.zeros_like(values)
        if head is not None:
            now, before, targets = (tensor / head.scale for tensor in (values, batch.values, batch.returns))
            value_loss = clipped_value_loss(now, before, targets, config.critic.cliprange)
        with torch.no_grad():
            low, high = config.clip_ranges
            ratio = importance_ratio(
                log_probs, batch.log_probs, batch.mask, cast(str, config.importance_sampling_level)
            )
            clipped = ((ratio < 1 - low) | (ratio > 1 + high)).float()
            ratio_error = log_ratio(log_probs, batch.sampled_log_probs).abs()  # before the first step, π is π_old
            measured = (policy_loss, estimated_kl(batch.log_probs, log_probs), clipped, value_loss, ratio_error)
            sums = torch.stack([masked_sum(metric, batch.mask) for metric in measured])
        return masked_sum(policy_loss + value_loss + router_losses, batch.mask), sums

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"policy_steps": self.policy_steps, "has_moved": self.has_moved, "update": None}
        if progress := self.progress:
            state["update"] = {
                "batch": progress.batch and vars(progress.batch.copy()),
                "measured": torch.tensor(progress.measured, dtype=torch.float64),  # JSON has no NaN
                "steps": progress.steps,
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy_steps = state["policy_steps"]
        self.has_moved = state["has_moved"]
        if (update := state["update"]) is not None:
            kind = Batch if self.config.teacher is None else TaughtBatch
            batch = update["batch"] and kind(*(update["batch"][item.name].clone() for item in fields(kind)))
            steps = [norms and GradNorms(*norms) for norms in update["steps"]]
            self.progress = UpdateProgress(batch, update["measured"].tolist(), steps)
