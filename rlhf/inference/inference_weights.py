"""The sampler runs on copies of the linear layers, in the form that is fastest for a few rows at a time."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models import model_utils
from rlhf.models.fused_lora import is_linear, matrix, plain_adapter
from rlhf.models.patching import Forward, patched_forwards
from rlhf.runtime import matmul


class InferenceWeights:
    """Copies the layers that gain from it, within half of the sampler's budget."""

    def __init__(self, model: Any, compute: torch.dtype, device_type: str, sampler_budget: int) -> None:
        self.compute = compute
        self.size = 0  # bytes
        self._layers: list[nn.Module] = []
        room = sampler_budget // 2
        can_prepack = matmul.can_prepack(device_type, compute)
        for layer in _linear_layers(model_utils.blocks(model)):
            weight = layer.weight
            # Autocast keeps its cast of a trained weight, but casts a frozen one again at every token.
            cast_often = weight.dtype != compute and not weight.requires_grad
            size = weight.numel() * compute.itemsize
            if (cast_often or can_prepack) and self.size + size <= room:
                self._layers.append(layer)
                self.size += size
        head = model.get_output_embeddings()
        # In half precision, the centred head makes a copy of its own.
        can_copy_head = type(head) is nn.Linear and compute == torch.float32 and can_prepack
        self.copies_head = can_copy_head and self.size + 4 * head.weight.numel() <= room
        if self.copies_head:
            self.size += 4 * head.weight.numel()

    def in_use(self) -> AbstractContextManager[None]:
        """Inside, the model runs on fresh copies of its current weights. Use it only without gradients."""
        return patched_forwards({layer: _copy(layer, self.compute) for layer in self._layers})


def _linear_layers(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """The linear layers among and inside these modules, bare or with a plain LoRA adapter."""
    for module in modules:
        if is_linear(module) or plain_adapter(module):
            yield module
        elif not hasattr(module, "base_layer"):  # other adapters read their layers' weights in ways of their own
            yield from _linear_layers(module.children())


def _copy(layer: Any, compute: torch.dtype) -> Forward:
    adapter = plain_adapter(layer)
    if adapter is None:
        return matmul.prepacked_linear(matrix(layer), layer.bias, compute)
    weight = matrix(adapter.base)
    a = adapter.a.weight
    b = adapter.b.weight * adapter.scale
    if compute == torch.float32:
        return matmul.prepacked_linear(torch.addmm(weight, b, a), layer.bias, compute)
    # Merged in half precision, part of a small adapter would be rounded away. So B joins the base as more columns.
    down = matmul.prepacked_linear(a, None, compute)
    joined = matmul.prepacked_linear(torch.cat([weight.to(compute), b.to(compute)], dim=1), layer.bias, compute)

    def forward(inputs: Tensor) -> Tensor:
        inputs = inputs.to(compute)
        return joined(torch.cat([inputs, down(inputs)], dim=-1))

    return forward
