"""Linear layers through oneDNN. torch's fp32 default is MKL, which on AMD CPUs is up to twice as slow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
USUAL_ROWS = 32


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


def can_prepare(device_type: str, dtype: torch.dtype) -> bool:
    if not HAS_ONEDNN or device_type != "cpu":
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def prepared(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """[out, in], [out] → that layer in `dtype`, without gradients.

    A CPU's product first rearranges the weights, which for a few rows takes as long as the rest. This does it once.
    """
    weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
    if not can_prepare(weight.device.type, dtype):
        return partial(F.linear, weight=weight, bias=bias)
    arranged = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), USUAL_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: product(inputs.to(dtype).contiguous(), arranged, bias, "none", [], "")
