"""The centred head computes only the small, varying part of the logits in half precision.

GPT-2's logits sit near −74, where bf16 steps by 0.5. So with w̄ a typical row and h̄ a typical hidden state, W h = (W −
w̄)(h − h̄) + (W − w̄) h̄ + w̄ h. The last two terms are cheap, and are fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TYPICAL_ROWS = 1024  # the equation holds for any w̄, so a sample of the rows will do
# How many weights are centred at once. An fp32 copy of all can take gigabytes, and a CPU is fastest within its cache.
CHUNK_WEIGHTS = {"cpu": 2**18}
DEFAULT_CHUNK_WEIGHTS = 2**24


class WeightStore(Protocol):
    """Where an engine keeps what it derives from the weights."""

    def keep(self, tensor: Tensor) -> Tensor: ...

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]: ...


def centred(
    layer: nn.Linear, typical: Tensor, keeps_level: bool, store: WeightStore | None = None
) -> Callable[[Tensor], Tensor]:
    """[N, H] → fp32 [N, V]. `typical` is h̄. Without `keeps_level` it leaves out w̄ h, which a softmax ignores."""
    # These are read now, because by the time of a call other weights may be swapped into the layer.
    parameter = layer.weight
    bias = layer.bias
    weight = parameter.detach()
    device_type = weight.device.type
    rows = max(CHUNK_WEIGHTS.get(device_type, DEFAULT_CHUNK_WEIGHTS) // layer.in_features, 1)
    differences = torch.empty_like(weight, dtype=torch.get_autocast_dtype(device_type))  # W − w̄
    with torch.autocast(device_type, enabled=False):
        typical_row = weight[:: len(weight) // TYPICAL_ROWS + 1].float().mean(0)
        chunk_offsets = []
        for chunk, rounded in zip(weight.split(rows), differences.split(rows), strict=True):
            exact = chunk - typical_row
            rounded.copy_(exact)
            chunk_offsets.append(F.linear(typical, exact))
        offsets = torch.cat(chunk_offsets)  # (W − w̄) h̄
    if store:
        typical_row = store.keep(typical_row)
        varying_part = partial(
            _stored, store.linear(differences, None), differences.dtype, store.keep(offsets), typical
        )
    else:
        varying_part = partial(_differentiable, parameter, differences, offsets, typical)

    def project(hidden_states: Tensor) -> Tensor:
        hidden_states = hidden_states.float()
        logits = varying_part(hidden_states)
        if bias is not None:
            logits = logits + bias
        return logits + (hidden_states * typical_row).sum(-1, keepdim=True) if keeps_level else logits

    return project


def _stored(
    multiply: Callable[[Tensor], Tensor], dtype: torch.dtype, offsets: Tensor, typical: Tensor, hidden_states: Tensor
) -> Tensor:
    return multiply((hidden_states - typical).to(dtype)).float().add_(offsets)


def _differentiable(weight: Tensor, differences: Tensor, offsets: Tensor, typical: Tensor, states: Tensor) -> Tensor:
    return _Centred.apply(states, weight, differences, offsets, typical)


class _Centred(torch.autograd.Function):
    """(W − w̄) h, with w̄ as a constant. `weight` is here only to be given its gradient."""

    @staticmethod
    def forward(
        context: Any, hidden_states: Tensor, weight: Tensor, differences: Tensor, offsets: Tensor, typical: Tensor
    ) -> Tensor:
        context.save_for_backward(hidden_states, differences)
        return F.linear((hidden_states - typical).to(differences.dtype), differences).float().add_(offsets)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden_states, differences = context.saved_tensors
        gradient = gradient.to(differences.dtype)
        grad_states = gradient @ differences if context.needs_input_grad[0] else None
        grad_weight = gradient.T @ hidden_states.to(gradient.dtype) if context.needs_input_grad[1] else None
        return grad_states, grad_weight, None, None, None, None
