"""This runs linear layers on a CPU through oneDNN. torch's fp32 default is MKL, which is up to twice as slow on AMD."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
TYPICAL_BATCH_SIZE = 32


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            grad_output @ weight if needs_inputs else None,
            grad_output.T @ inputs if needs_weight else None,
            grad_output.sum(0) if needs_bias else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[N, H], [V, H], [V] → [N, V], in fp32."""
    if HAS_ONEDNN and inputs.device.type == "cpu":
        return _OneDNNLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def can_prepack(device_type: str, dtype: torch.dtype) -> bool:
    if not HAS_ONEDNN or device_type != "cpu":
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def prepacked_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """[out, in], [out] → that layer, without gradients, for a dtype that `can_prepack`.

    A matmul on a CPU first repacks the weights, which for a few rows takes as long as the rest. This packs them once.
    """
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), TYPICAL_BATCH_SIZE)
    matmul = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: matmul(inputs.contiguous(), packed_weight, bias, "none", [], "")
