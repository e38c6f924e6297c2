"""The optimiser reduces and clips gradients, scales fp16 losses, and steps Adam on a learning rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from rlhf.config.training import StepSettings
from rlhf.models.model_utils import trained_weights
from rlhf.models.trainable_weights import load_trained_weight
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime

VALUE_HEAD_LR = 0.02
STEPS_TO_DOUBLE_LOSS_SCALE = 200


class GradNorms(NamedTuple):
    """The gradient norms before clipping. The policy's is None while only the critic is trained."""

    policy: float | None
    critic: float


def lr_factor(decay: str, warmup: int, done: int, total: int) -> float:
    """The share of the peak learning rate after `done` of `total` iterations.

    It is never 0, which would waste a rollout.
    """
    if done < warmup:
        return (done + 1) / (warmup + 1)
    elapsed = (done - warmup) / (total - warmup)
    decays = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return decays[decay]


def _groups(weights: list[nn.Parameter], lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """Only matrices decay, and one fused step cannot take both sharded and whole weights."""
    by_kind = defaultdict(list)
    for weight in weights:
        by_kind[weight_decay if weight.ndim > 1 else 0.0, sharding.is_sharded(weight)].append(weight)
    return [{"params": own, "lr": lr, "weight_decay": decay} for (decay, _), own in by_kind.items()]


class Optimizer:
    """AdamW over a module that has an `actor`, and may have a `value_head` and a `critic`."""

    def __init__(self, module: Any, settings: StepSettings, runtime: Runtime, critic_lr: float = 0.0) -> None:
        self.max_grad_norm = settings.max_grad_norm
        self.runtime = runtime
        self.weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.policy = trained_weights(module.actor)
        head = trained_weights(getattr(module, "value_head", None))
        backbone = trained_weights(getattr(module, "critic", None))
        self.critic = head + backbone
        head_lr = VALUE_HEAD_LR if backbone else critic_lr
        decay = settings.weight_decay
        self._policy_groups = _groups(self.policy, 0.0, decay)
        critic_groups = _groups(head, head_lr, 0.0) + _groups(backbone, critic_lr, decay)
        self.adam = torch.optim.Adam(self._policy_groups + critic_groups, fused=True, decoupled_weight_decay=True)
        # Small fp16 gradients underflow unless the loss is scaled up.
        self.scales_loss = runtime.precision == "fp16"
        self.loss_scale = 1024.0 if self.scales_loss else 1.0
        self.steps_since_overflow = 0

    def step(self, policy_lr: float | None) -> GradNorms | None:
        """Collective: reduce and clip the gradients, and update the weights. Without `policy_lr`, only the critic's.

        If the gradient is not finite, every rank skips the update and returns None.
        """
        parts = [self.critic] if policy_lr is None else [self.critic, self.policy]
        sharding.reduce_gradients([weight for part in parts for weight in part], self.runtime)
        norms = [sharding.gradient_norm(part, self.runtime) / self.loss_scale for part in parts]
        finite = all(map(math.isfinite, norms))
        if finite:
            for part, norm in zip(parts, norms, strict=True):
                self._multiply_gradients(part, self.max_grad_norm / max(norm, self.max_grad_norm) / self.loss_scale)
            for group in self._policy_groups:
                group["lr"] = policy_lr or 0.0
            self.adam.step()
        self.steps_since_overflow = self.steps_since_overflow + 1 if finite else 0
        if self.scales_loss and self.steps_since_overflow % STEPS_TO_DOUBLE_LOSS_SCALE == 0:
            self.loss_scale *= 2 if finite else 0.25
        if not finite:
            return None
        return GradNorms(None if policy_lr is None else norms[1], norms[0])

    @contextmanager
    def fresh_gradients(self) -> Iterator[None]:
        """Zero the gradients after a step, and also before it, since the user's model may come with some."""
        self.adam.zero_grad()
        try:
            yield
        finally:
            self.adam.zero_grad()

    @staticmethod
    def _multiply_gradients(weights: list[nn.Parameter], factor: float) -> None:
        if weights and factor != 1:
            gradients = [sharding.local_shard(weight.grad) for weight in weights if weight.grad is not None]
            torch._foreach_mul_(gradients, factor)

    def state_dict(self) -> dict[str, Any]:
        """The state goes by the weights' names, so that any number of ranks can load it."""
        return {
            "weights": dict(self.weights),
            "adam": {name: self.adam.state.get(weight) for name, weight in self.weights.items()},  # None until stepped
            "loss_scale": self.loss_scale if self.scales_loss else None,
            "steps_since_overflow": self.steps_since_overflow,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weight in self.weights.items():
            load_trained_weight(weight, name, state["weights"])
            if saved := state["adam"][name]:
                moments = {
                    key: sharding.fill(torch.empty_like(weight), saved[key]) for key in ("exp_avg", "exp_avg_sq")
                }
                self.adam.state[weight] = moments | {"step": saved["step"].to(weight.device, copy=True)}
        if state["loss_scale"] and self.scales_loss:
            self.loss_scale = state["loss_scale"]
        self.steps_since_overflow = state["steps_since_overflow"]
