"""A linear layer through oneDNN. torch's fp32 default is MKL, which on AMD CPUs is up to twice as slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        return (
            gradient @ weight if for_inputs else None,
            gradient.T @ inputs if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[N, H], [V, H], [V] → [N, V], in fp32."""
    if HAS_ONEDNN and inputs.device.type == "cpu":
        return _OneDNNLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)
