"""Copies of the linear layers for sampling, in the form that is fastest for a few rows at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from rlhf.models import model_utils
from rlhf.models.fused_lora import Adapter, is_linear, matrix, plain_adapter
from rlhf.runtime import matmul


class _Layer(NamedTuple):
    module: nn.Module  # whose place the copy takes
    base: Any
    adapter: Adapter | None

    def copy(self, compute: torch.dtype) -> model_utils.Forward:
        weight, bias, adapter = matrix(self.base), self.base.bias, self.adapter
        if adapter is None:
            return matmul.prepacked_linear(weight, bias, compute)
        a, b = adapter.a.weight, adapter.b.weight * adapter.scale
        if compute == torch.float32:
            return matmul.prepacked_linear(torch.addmm(weight, b, a), bias, compute)
        # Merged in half precision, part of a young adapter would be rounded away. So B joins the base as more columns.
        narrow = matmul.prepacked_linear(a, None, compute)
        joined = matmul.prepacked_linear(torch.cat([weight.to(compute), b.to(compute)], dim=1), bias, compute)
        return lambda inputs: joined(torch.cat([rounded := inputs.to(compute), narrow(rounded)], dim=-1))


class InferenceWeights:
    """Of the layers that gain from one, as far as half of the sampler's budget goes."""

    def __init__(self, model: Any, compute: torch.dtype, device_type: str, sampler_budget: int) -> None:
        self.compute, self.size, room = compute, 0, sampler_budget // 2
        self._layers: list[_Layer] = []
        for layer in (layer for block in model_utils.blocks(model) for layer in self._found(block)):
            weight = layer.base.weight
            # Autocast keeps its cast of a trained weight, but casts a frozen one again at every token.
            cast_often = weight.dtype != compute and not weight.requires_grad
            size = weight.numel() * compute.itemsize
            if (cast_often or matmul.can_prepack(device_type, compute)) and self.size + size <= room:
                self._layers.append(layer)
                self.size += size
        head = model.get_output_embeddings()
        self.of_head = (  # in half precision, the head makes a copy of its own
            type(head) is nn.Linear
            and compute == torch.float32
            and matmul.can_prepack(device_type, compute)
            and self.size + 4 * head.weight.numel() <= room
        )
        self.size += 4 * head.weight.numel() if self.of_head else 0

    def _found(self, module: nn.Module) -> Iterator[_Layer]:
        adapter = plain_adapter(module)
        base = adapter.base if adapter else module
        if is_linear(base):
            yield _Layer(module, base, adapter)
        elif not hasattr(module, "base_layer"):  # other adapters read their layers' weights in ways of their own
            for child in module.children():
                yield from self._found(child)

    def in_use(self) -> AbstractContextManager[None]:
        """Makes them from the weights as they are now. For passes without gradients."""
        return model_utils.overridden({layer.module: layer.copy(self.compute) for layer in self._layers})
