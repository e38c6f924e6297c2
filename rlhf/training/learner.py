"""A batch with advantages → optimiser steps. Every process holds the whole batch, and computes a share of it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.kl import estimated_kl
from rlhf.algorithms.losses import clipped_value_loss, log_ratio
from rlhf.algorithms.ppo import PPO
from rlhf.algorithms.statistics import explained_variance, masked_sum
from rlhf.batch import Batch, micro_batches
from rlhf.config import Config
from rlhf.metrics.summary import Metrics, mean
from rlhf.policy.policy import Policy
from rlhf.seeding import Stream, generator
from rlhf.training.optimizer import Norms, Optimizer, rate_factor

MEANS = ("policy/loss", "policy/approx_kl", "policy/clip_fraction", "critic/loss")
MEASURED = (*MEANS, "policy/ratio_error")


class Learner:
    def __init__(self, policy: Policy, algorithm: PPO, config: Config) -> None:
        self.module, self.runtime, self.algorithm, self.config = policy.module, policy.runtime, algorithm, config
        self.optimizer = Optimizer(
            self.module, cast(float, config.critic.learning_rate), config.max_grad_norm, self.runtime
        )
        self.policy_steps, self.has_moved = 0, False

    def update(self, batch: Batch | None, iteration: int, kl_coef: float) -> Metrics:
        """Collective. The batch is None if no episode is fit to train on."""
        rate, limit = self._policy_rate(iteration), self.config.kl.early_stop
        self.optimizer.discard_gradients()  # a loaded model, or an interrupted pass, may have left some
        measured: list[dict[str, float]] = []
        steps: list[Norms | None] = []
        for rows in self._minibatches(len(batch) if batch else 0, iteration):
            assert batch is not None
            backward = partial(self._backward, batch, rows, kl_coef, rate is not None)
            shares = self.runtime.gather(backward, has_collectives=self.runtime.sharded)
            measured.append(dict(zip(MEASURED, np.sum(shares, axis=0).tolist(), strict=True)))
            if steps and limit is not None and measured[-1]["policy/approx_kl"] > limit:
                self.optimizer.discard_gradients()
                break
            steps.append(self.optimizer.step(rate))

        taken = [norms for norms in steps if norms is not None]
        self.policy_steps += len(taken) if rate is not None else 0
        self.has_moved |= any(norms.policy for norms in taken)
        return {
            **{key: mean(figures[key] for figures in measured) for key in MEANS},
            "policy/ratio_error": measured[0]["policy/ratio_error"] if measured else None,
            "policy/grad_norm": mean(norms.policy for norms in taken if norms.policy is not None),
            "policy/learning_rate": rate or 0.0,
            "critic/grad_norm": mean(norms.critic for norms in taken),
            "critic/explained_variance": explained_variance(batch.values, batch.returns, batch.mask) if batch else None,
            "update/steps": len(taken),
            "update/skipped": len(steps) - len(taken),
        }

    def _policy_rate(self, iteration: int) -> float | None:
        """None during the critic's warm-up."""
        config, waited = self.config, self.config.critic.warmup
        if iteration <= waited:
            return None
        return cast(float, config.learning_rate) * rate_factor(
            config, iteration - 1 - waited, config.iterations - waited
        )

    def _minibatches(self, size: int, iteration: int) -> Iterator[list[int]]:
        for epoch in range(self.config.update_epochs):
            order = generator(self.config.seed, Stream.MINIBATCHES, iteration, epoch).permutation(size)
            yield from (rows.tolist() for rows in np.array_split(order, self.config.minibatches) if len(rows))

    def _backward(self, batch: Batch, rows: list[int], kl_coef: float, train_actor: bool) -> list[float]:
        """Add this process's part of the minibatch's gradient, and return its part of each mean in MEASURED."""
        actions = int(batch.mask[rows].sum())  # of all processes: every action weighs the same, wherever it runs
        totals = torch.zeros(len(MEASURED), device=self.runtime.device)
        for micro_rows, weight in self._my_micro_batches(batch.lengths.tolist(), rows):
            loss, sums = self._loss(batch.select(micro_rows, self.runtime.device), kl_coef, train_actor)
            (loss * (weight * self.optimizer.loss_scale / actions)).backward()
            totals += sums * (weight / actions)
        return totals.tolist()

    def _loss(self, batch: Batch, kl_coef: float, train_actor: bool) -> tuple[Tensor, Tensor]:
        """The loss and each figure in MEASURED, summed over the actions."""
        config = self.config
        with self.runtime.autocast():
            log_probs, entropies, values = self.module(batch, train_actor, config.entropy_coef > 0)
        policy_loss = self.algorithm.loss(log_probs, batch, kl_coef) - config.entropy_coef * entropies
        scale = self.module.value_head.scale
        value_loss = clipped_value_loss(
            values / scale, batch.values / scale, batch.returns / scale, config.critic.cliprange
        )
        with torch.no_grad():
            drift = log_ratio(log_probs, batch.log_probs)
            clipped = (drift.expm1().abs() > config.cliprange).float()
            figures = (policy_loss, estimated_kl(batch.log_probs, log_probs), clipped, value_loss, drift.abs())
            sums = torch.stack([masked_sum(figure, batch.mask) for figure in figures])
        return masked_sum(policy_loss + value_loss, batch.mask), sums

    def _my_micro_batches(self, lengths: Sequence[int], rows: list[int]) -> list[tuple[list[int], float]]:
        """Rows and their weight. Every process makes the same plan, in which each has about as many tokens."""
        shares: list[list[int]] = [[] for _ in range(self.runtime.size)]
        loads = [0] * self.runtime.size
        for row in sorted(rows, key=lambda row: -lengths[row]):
            lightest = loads.index(min(loads))
            shares[lightest].append(row)
            loads[lightest] += lengths[row]
        plans = [micro_batches(lengths, self.config.micro_batch_tokens, share) for share in shares]
        mine = plans[self.runtime.rank]
        # Sharded processes talk in every pass, so those with fewer make up the number with passes of no weight.
        fillers = max(map(len, plans)) - len(mine) if self.runtime.sharded else 0
        return [(micro_rows, 1.0) for micro_rows in mine] + [([min(rows, key=lengths.__getitem__)], 0.0)] * fillers

    def state_dict(self) -> dict[str, Any]:
        return {"policy_steps": self.policy_steps, "has_moved": self.has_moved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy_steps, self.has_moved = state["policy_steps"], state["has_moved"]
