"""Gradients → new weights: reduction, clipping, the schedule and Adam."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from rlhf.models.actor_critic import trained
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime

VALUE_HEAD_LR = 0.02
STEPS_TO_DOUBLE_LOSS_SCALE = 200


class Norms(NamedTuple):
    """Before clipping. The policy's is None while only the critic is trained."""

    policy: float | None
    critic: float


def lr_factor(decay: str, warmup: int, done: int, total: int) -> float:
    """The share of the peak rate after `done` of `total` iterations. It is never 0, which would waste a rollout."""
    if done < warmup:
        return (done + 1) / (warmup + 1)
    elapsed = (done - warmup) / (total - warmup)
    decays = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return decays[decay]


def load_trained_weight(weight: nn.Parameter, name: str, stored: Mapping[str, sharding.Rows | None]) -> None:
    """Copy a checkpoint's values into the weight. It has None for one that is to stay new."""
    if (rows := stored[name]) is not None:
        sharding.fill(weight, rows)


class Optimizer:
    """`module` has an `actor`, and may have a `value_head` and a `critic`."""

    def __init__(self, module: nn.Module, max_grad_norm: float, runtime: Runtime, critic_rate: float = 0.0) -> None:
        self.max_grad_norm, self.runtime = max_grad_norm, runtime
        self.weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.policy, head, trunk = (trained(getattr(module, name, None)) for name in ("actor", "value_head", "critic"))
        self.critic = head + trunk
        rates = {"policy": 0.0, "head": VALUE_HEAD_LR if trunk else critic_rate, "trunk": critic_rate}
        groups: list[dict[str, Any]] = [
            {"params": [w for w in weights if sharding.is_sharded(w) == split], "lr": rates[part], "part": part}
            for part, weights in zip(rates, (self.policy, head, trunk), strict=True)
            for split in (False, True)  # one fused step cannot take both kinds
        ]
        self.adam = torch.optim.Adam(groups, fused=True)
        # Small fp16 gradients underflow unless the loss is scaled up.
        self.scales_loss = runtime.precision == "fp16"
        self.loss_scale, self.steps_since_overflow = 1024.0 if self.scales_loss else 1.0, 0

    def step(self, policy_rate: float | None) -> Norms | None:
        """Collective. If the gradient is not finite, every process changes nothing and returns None."""
        parts = [self.critic] if policy_rate is None else [self.critic, self.policy]
        sharding.reduce_gradients([weight for part in parts for weight in part], self.runtime)
        norms = [sharding.gradient_norm(part, self.runtime) / self.loss_scale for part in parts]
        finite = all(map(math.isfinite, norms))
        if finite:
            for part, norm in zip(parts, norms, strict=True):
                self._multiply_gradients(part, self.max_grad_norm / max(norm, self.max_grad_norm) / self.loss_scale)
            for group in self.adam.param_groups:
                if group["part"] == "policy":
                    group["lr"] = policy_rate or 0.0
            self.adam.step()
        self._adapt_loss_scale(finite)
        return Norms(None if policy_rate is None else norms[1], norms[0]) if finite else None

    @contextmanager
    def fresh_gradients(self) -> Iterator[None]:
        """Around a step's backward passes and the step. A model that the user has loaded may come with gradients."""
        self.adam.zero_grad()
        try:
            yield
        finally:
            self.adam.zero_grad()

    @staticmethod
    def _multiply_gradients(weights: list[nn.Parameter], factor: float) -> None:
        if weights and factor != 1:
            torch._foreach_mul_(
                [sharding.local_shard(weight.grad) for weight in weights if weight.grad is not None], factor
            )

    def _adapt_loss_scale(self, finite: bool) -> None:
        self.steps_since_overflow = self.steps_since_overflow + 1 if finite else 0
        if self.scales_loss and self.steps_since_overflow % STEPS_TO_DOUBLE_LOSS_SCALE == 0:
            self.loss_scale *= 2 if finite else 0.25

    def state_dict(self) -> dict[str, Any]:
        """By name, so that any number of processes can load them."""
        return {
            "weights": dict(self.weights),
            "adam": {name: self.adam.state.get(weight) for name, weight in self.weights.items()},  # None until its step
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
