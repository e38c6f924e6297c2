"""A plain LoRA layer, read out of peft's, and computed with fewer passes over its input and output."""

from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.model_utils import Forward


class Adapter(NamedTuple):
    """It adds scale × x Aᵀ Bᵀ to its base's output."""

    base: Any
    a: nn.Linear  # [r, in]
    b: nn.Linear  # [out, r]
    scale: float

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu and not torch.is_grad_enabled() and not self.b.weight.any():  # as in most references
            return self.base(inputs)
        weights = (matrix(self.base), self.base.bias, self.a.weight, self.b.weight * self.scale)
        return _Adapted.apply(inputs.flatten(0, -2), *weights).unflatten(0, inputs.shape[:-1])


def matrix(layer: Any) -> Tensor:
    """[out, in]"""
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def is_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """GPT-2's Conv1D is one too, with its weight transposed."""
    return type(layer) in (nn.Linear, Conv1D)


def plain_adapter(layer: Any) -> Adapter | None:
    """None for any other layer, for one on a quantised base, and for DoRA and its like."""
    if f"{type(layer).__module__}.{type(layer).__name__}" != "peft.tuners.lora.layer.Linear":
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.merged or layer.disable_adapters or layer.lora_variant or layer.lora_bias[names[0]]:
        return None
    adapter = Adapter(layer.base_layer, layer.lora_A[names[0]], layer.lora_B[names[0]], layer.scaling[names[0]])
    is_frozen = not any(weight.requires_grad for weight in adapter.base.parameters())
    return adapter if is_linear(adapter.base) and is_frozen else None


def fused_adapters(model: nn.Module) -> dict[nn.Module, Forward]:
    return {layer: adapter.forward for layer in model.modules() if (adapter := plain_adapter(layer))}


class _Adapted(torch.autograd.Function):
    """[N, in] → [N, out]. Each way, the adapter's product is added in place to the base's."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        narrow = F.linear(inputs, a)
        inputs = inputs.to(narrow.dtype)
        context.save_for_backward(inputs, weight, a, b, narrow)
        return F.linear(inputs, weight, bias).addmm_(narrow, b.T.to(narrow.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, a, b, narrow = (tensor.to(gradient.dtype) for tensor in context.saved_tensors)
        of_narrow = gradient @ b
        of_inputs = (gradient @ weight).addmm_(of_narrow, a) if context.needs_input_grad[0] else None
        return of_inputs, None, None, of_narrow.T @ inputs, (narrow.T @ gradient).T
