"""The engine's linear layers, in the form that is fastest for a few rows at a time.

A weight is copied only where that pays: to cast it once, to prepack it for a CPU, or to join small projections.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.inference.arena import Arena, aligned
from rlhf.models import model_utils
from rlhf.models.fused_lora import is_linear, matrix, plain_adapter
from rlhf.models.patching import Forward
from rlhf.runtime import matmul

Projection = tuple[Any, ...]  # linear layers that read the same input, and whose outputs are concatenated

# A GPU reads a larger projection for so long that two more kernel launches do not matter.
MOST_JOINED_WEIGHTS = 2**24


def plain_layers(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """The linear layers among and inside these modules that we may compute ourselves."""
    for module in modules:
        if is_plain_layer(module):
            yield module
        elif not hasattr(module, "base_layer"):  # other adapters read their layers' weights in ways of their own
            yield from plain_layers(module.children())


def is_plain_layer(layer: nn.Module) -> bool:
    """Whether it is a linear layer, bare or under plain LoRA, to which a user has added nothing."""
    is_known = is_linear(layer) or plain_adapter(layer, quantised=True) is not None
    return is_known and all(map(model_utils.is_unhooked, layer.modules()))


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


class InferenceWeights:
    """Decides which projections are copied, within `room` bytes, and builds them from the policy's current weights."""

    def __init__(
        self, projections: Sequence[Projection], head: nn.Module, compute: torch.dtype, prepacks: bool, room: int
    ) -> None:
        self.projections = projections
        self.compute = compute
        self.size = 0  # bytes
        self._prepacks = prepacks
        self._copied: set[Projection] = set()
        for projection in projections:
            if not all(is_linear(_base(layer)) for layer in projection):
                continue
            weights = [_base(layer).weight for layer in projection]
            count = sum(weight.numel() for weight in weights)
            needs_cast = any(weight.dtype != compute for weight in weights)
            gains = needs_cast or prepacks or (len(weights) > 1 and count <= MOST_JOINED_WEIGHTS)
            # Autocast would keep a cast of a trained weight anyway.
            is_free = needs_cast and all(weight.requires_grad for weight in weights)
            if is_free or (gains and self.size + count * compute.itemsize <= room):
                self._copied.add(projection)
                self.size += 0 if is_free else count * compute.itemsize
        # In half precision the centred head is a copy in any case.
        head_size = 4 * head.weight.numel() if type(head) is nn.Linear and compute == torch.float32 else 0
        self.copies_head = compute != torch.float32 or (prepacks and self.size + head_size <= room)
        self.size += head_size if self.copies_head else 0
        self.arena: Arena | None = None  # where `keep` puts tensors. Without one they stay where they are
        self.kept_bytes = 0  # the size of an arena that holds all that was given to `keep`

    def keep(self, tensor: Tensor) -> Tensor:
        """Every tensor that is derived from the weights, and that a decode step reads, goes through here."""
        self.kept_bytes += aligned(tensor.nbytes)
        return self.arena.empty(tensor.shape, tensor.dtype).copy_(tensor) if self.arena else tensor.detach()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Forward:
        """[out, in], [out] → a copy of that layer. Its input must have the compute dtype."""
        weight = weight.to(self.compute)
        bias = None if bias is None else self.keep(bias.to(self.compute))
        if self._prepacks:
            return matmul.prepacked_linear(weight, bias)
        return partial(F.linear, weight=self.keep(weight), bias=bias)

    def project(self, layers: Projection) -> Forward:
        """[..., in] → [..., the layers' outputs end to end]"""
        compute = self.compute
        bases = list(map(_base, layers))
        low_rank = _joined_adapters(layers)
        if layers in self._copied:
            weight = _joined([matrix(base).to(compute) for base in bases])
            # Merged in half precision, most of a small adapter would be rounded away.
            if low_rank and compute == torch.float32:
                weight = torch.addmm(weight, low_rank[1], low_rank[0])
                low_rank = None
            if low_rank and self._prepacks:
                return self._with_more_columns(weight, _joined_biases(bases), *low_rank)
            base_output = self.linear(weight, _joined_biases(bases))
        else:

            def base_output(inputs: Tensor) -> Tensor:
                return _joined([base(inputs) for base in bases], dim=-1)

        if low_rank is None:
            return base_output if compute == torch.float32 else lambda inputs: base_output(inputs.to(compute))
        down = self.linear(low_rank[0], None)
        up = self.keep(low_rank[1].T.to(compute).contiguous())

        def adapted(inputs: Tensor) -> Tensor:
            flat = inputs.to(compute).flatten(0, -2)
            return base_output(flat).addmm_(down(flat), up).unflatten(0, inputs.shape[:-1])

        return adapted

    def _with_more_columns(self, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> Forward:
        """B joins the base as more columns, since on a CPU a matmul costs more to call than to make a little longer."""
        down = self.linear(a, None)
        joined = self.linear(torch.cat([weight, b.to(weight.dtype)], dim=1), bias)
        compute = self.compute

        def adapted(inputs: Tensor) -> Tensor:
            inputs = inputs.to(compute)
            return joined(torch.cat([inputs, down(inputs)], dim=-1))

        return adapted


def _joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _joined_biases(bases: Sequence[Any]) -> Tensor | None:
    if all(base.bias is None for base in bases):
        return None
    return _joined([base.weight.new_zeros(len(matrix(base))) if base.bias is None else base.bias for base in bases])


def _joined_adapters(layers: Projection) -> tuple[Tensor, Tensor] | None:
    """The layers' adapters as one, in fp32: A [ranks, in], and a scaled, block-diagonal B [out, ranks]."""
    adapters = [plain_adapter(layer, quantised=True) for layer in layers]
    if not any(adapters):
        return None
    a = _joined([adapter.a.weight.float() for adapter in adapters if adapter])
    blocks = [
        adapter.b.weight.float() * adapter.scale if adapter else a.new_zeros(len(matrix(layer)), 0)
        for layer, adapter in zip(layers, adapters, strict=True)
    ]
    return a, torch.block_diag(*blocks)
