"""Fused LoRA computes a plain peft LoRA layer with fewer passes over its input and output."""

from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.model_utils import trained_weights
from rlhf.models.patching import Forward


class Adapter(NamedTuple):
    """A LoRA layer, which adds scale × x Aᵀ Bᵀ to its base's output."""

    base: Any
    a: nn.Linear  # [r, in]
    b: nn.Linear  # [out, r]
    scale: float

    def forward(self, inputs: Tensor) -> Tensor:
        # In most references B is still zero. Only on a CPU is it cheap to look.
        if inputs.is_cpu and not torch.is_grad_enabled() and not self.b.weight.any():
            return self.base(inputs)
        scaled_b = self.b.weight * self.scale
        outputs = _FusedLora.apply(inputs.flatten(0, -2), matrix(self.base), self.base.bias, self.a.weight, scaled_b)
        return outputs.unflatten(0, inputs.shape[:-1])


def matrix(layer: Any) -> Tensor:
    """A linear layer's weight as [out, in]."""
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def is_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """GPT-2's Conv1D is a linear layer too, with its weight transposed."""
    return type(layer) in (nn.Linear, Conv1D)


def plain_adapter(layer: Any, quantised: bool = False) -> Adapter | None:
    """The parts of a plain LoRA layer. None for any other, such as DoRA, and on a 4-bit base unless `quantised`."""
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    is_4bit = quantised and kind == "peft.tuners.lora.bnb.Linear4bit"
    if kind != "peft.tuners.lora.layer.Linear" and not is_4bit:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.merged or layer.disable_adapters or layer.lora_variant:
        return None
    (name,) = names
    base = layer.base_layer
    if layer.lora_bias[name] or not (is_linear(base) or is_4bit) or trained_weights(base):
        return None
    return Adapter(base, layer.lora_A[name], layer.lora_B[name], layer.scaling[name])


def fused_adapters(model: nn.Module) -> dict[nn.Module, Forward]:
    return {layer: adapter.forward for layer in model.modules() if (adapter := plain_adapter(layer))}


class _FusedLora(torch.autograd.Function):
    """[N, in] → [N, out]. In both directions, the adapter's matmul is added in place to the base's."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        low_rank = F.linear(inputs, a)
        inputs = inputs.to(low_rank.dtype)
        context.save_for_backward(inputs, weight, a, b, low_rank)
        return F.linear(inputs, weight, bias).addmm_(low_rank, b.T.to(low_rank.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, a, b, low_rank = (tensor.to(gradient.dtype) for tensor in context.saved_tensors)
        grad_low_rank = gradient @ b
        grad_inputs = (gradient @ weight).addmm_(grad_low_rank, a) if context.needs_input_grad[0] else None
        return grad_inputs, None, None, grad_low_rank.T @ inputs, (low_rank.T @ gradient).T
