"""Attention over the paged KV cache, for one forward pass of N tokens. The rest of a model treats each token alone.

A pass reaches the attention layers on the mask, which transformers hands on unchanged if it has four dimensions.
B is rows, T a row's new tokens, L its tokens in all, and D the width of a head.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from rlhf.inference.kv_cache import PADDING_SLOT, KVCache, Slots
from rlhf.inference.scheduler import Prefill
from rlhf.utils.row_splitting import micro_batches

IMPLEMENTATION = "rlhf_paged"
# Attention may be given these tensors and ignore them. Any other, such as a sink or a bias, changes its result.
IGNORED_TENSORS = ("position_ids", "cache_position")


class Layer(NamedTuple):
    """How one attention layer works."""

    number: int
    key_heads: int
    scale: float
    window: int | None  # a token sees this many, itself included
    softcap: float | None


class Pass(ABC):
    def __init__(self) -> None:
        self.memo: dict[Any, Any] = {}  # for what the layers of a pass would each compute alike

    @abstractmethod
    def attend(self, layer: Layer, query: Tensor, keys_values: Tensor) -> Tensor:
        """[N, heads, D], [N, cache width] → [N, heads × D]. It stores the new keys and values first."""


def _attention_function(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """What transformers' attention layers call. Each tensor is [B, heads, T, D], and the result [B, T, heads, D]."""
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in IGNORED_TENSORS:
            raise NotImplementedError(f"its attention takes {name}")
    rows, heads, length, width = query.shape
    softcap = softcap if attention_mask.applies_softcap else None
    layer = Layer(module.layer_idx, key.shape[1], scaling or width**-0.5, sliding_window, softcap)
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    attended = attention_mask.paged.attend(layer, query, torch.cat([key.flatten(1), value.flatten(1)], dim=1))
    return attended.view(rows, length, heads, -1), None


AttentionInterface.register(IMPLEMENTATION, _attention_function)


class SurveyPass(Pass):
    """Computes nothing. It finds out which layers a model has, and how wide the cache of each is."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self.widths: dict[int, int] = {}

    def attend(self, layer: Layer, query: Tensor, keys_values: Tensor) -> Tensor:
        self.layers.append(layer)
        self.widths[layer.number] = keys_values.shape[1]
        tokens, heads, key_width = query.shape
        return query.new_zeros(tokens, heads * (keys_values.shape[1] // layer.key_heads - key_width))


class _Group:
    """Rows of similar length, whose keys and values are gathered for one attention call."""

    def __init__(self, table: Tensor, positions: Tensor) -> None:
        """`table` [B, L] has each row's slots, and `positions` [B, T] are those of its queries."""
        self._distances = positions[:, :, None] - torch.arange(table.shape[1], device=table.device)
        # A slot that a row has yet to write may hold another row's overflow, which no mask can hide.
        self._slots = table.masked_fill(self._distances[:, -1] < 0, PADDING_SLOT)
        self._masks: dict[int | None, Tensor] = {}

    def gather(self, layer: Layer, cache: Tensor, key_width: int) -> tuple[Tensor, Tensor, Tensor]:
        """The keys and the values, each [B, key heads, L, D], and the additive mask [B, 1, T, L]."""
        if layer.window not in self._masks:
            hidden = self._distances < 0
            if layer.window:
                hidden |= self._distances >= layer.window
            self._masks[layer.window] = cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None]
        gathered = F.embedding(self._slots, cache)
        if cache.shape[1] == 2 * layer.key_heads * key_width:
            keys, values = gathered.view(*self._slots.shape, -1, key_width).transpose(1, 2).chunk(2, dim=1)
        else:  # the values have another width, as in DeepSeek's attention
            parts = gathered.tensor_split([layer.key_heads * key_width], dim=2)
            keys, values = (part.unflatten(2, (layer.key_heads, -1)).transpose(1, 2) for part in parts)
        return keys, values, self._masks[layer.window]


def _attention(layer: Layer, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if layer.softcap is None:
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=layer.scale)
    scores = torch.tanh(query @ keys.mT * (layer.scale / layer.softcap)) * layer.softcap
    return (scores + mask).softmax(-1, dtype=torch.float32).to(values.dtype) @ values


class CachedPass(Pass):
    def __init__(self, cache: KVCache, new_slots: Tensor) -> None:
        super().__init__()
        self._cache = cache
        self._new_slots = new_slots

    def attend(self, layer: Layer, query: Tensor, keys_values: Tensor) -> Tensor:
        cache = self._cache.layers[layer.number]
        cache.index_copy_(0, self._new_slots, keys_values.to(cache.dtype))
        return self._read(layer, query.to(cache.dtype), cache)

    @abstractmethod
    def _read(self, layer: Layer, query: Tensor, cache: Tensor) -> Tensor: ...


class DecodePass(CachedPass):
    """One new token for each row. Its shapes follow from its arguments' shapes, and the host reads nothing."""

    def __init__(self, cache: KVCache, table: Tensor, positions: Tensor, groups: Sequence[tuple[int, int]]) -> None:
        """`groups` splits the rows in order: for each group, its number of rows and its greatest length."""
        super().__init__(cache, newest_slots(table, positions))
        self._sizes = [size for size, _ in groups]
        parts = zip(table.split(self._sizes), positions.split(self._sizes), groups, strict=True)
        self._groups = [_Group(slots[:, :length], own[:, None]) for slots, own, (_, length) in parts]

    def _read(self, layer: Layer, query: Tensor, cache: Tensor) -> Tensor:
        # The query heads that share a key head stand in for a query's length, so the keys are never repeated.
        rows, _, width = query.shape
        queries = query.view(rows, layer.key_heads, -1, width).split_with_sizes(self._sizes)
        attended = [
            _attention(layer, own, *group.gather(layer, cache, width))
            for own, group in zip(queries, self._groups, strict=True)
        ]
        return (torch.cat(attended) if len(attended) > 1 else attended[0]).reshape(rows, -1)


class PrefillPass(CachedPass):
    """Any number of new tokens for each row, packed end to end. A row may read slots that another one writes."""

    def __init__(self, cache: KVCache, prefills: Sequence[Prefill], gathered_tokens: int, device: torch.device) -> None:
        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(values, device=device)

        super().__init__(cache, tensor(np.concatenate([prefill.slots[prefill.start :] for prefill in prefills])))
        counts = np.array([len(prefill.tokens) for prefill in prefills])
        firsts = counts.cumsum() - counts
        positions = np.concatenate([np.arange(prefill.start, len(prefill.slots)) for prefill in prefills])
        self.tokens = tensor([token for prefill in prefills for token in prefill.tokens])
        self.positions = tensor(positions)
        self._groups: list[tuple[Tensor, _Group]] = []
        all_queries = []
        for rows in micro_batches([len(prefill.slots) for prefill in prefills], gathered_tokens):
            # [B, T]: each query's index in the pass. A row is padded with repeats of its last one.
            queries = firsts[rows, None] + np.minimum(np.arange(counts[rows].max()), counts[rows, None] - 1)
            table = slot_table([prefills[row].slots for row in rows], len(rows), len(prefills[rows[0]].slots))
            self._groups.append((tensor(queries), _Group(table.to(device), tensor(positions[queries]))))
            all_queries.append(queries.ravel())
        self._unpadded = tensor(np.unique(np.concatenate(all_queries), return_index=True)[1])

    def _read(self, layer: Layer, query: Tensor, cache: Tensor) -> Tensor:
        _, heads, width = query.shape
        attended = []
        for queries, group in self._groups:
            *keys_values, mask = group.gather(layer, cache, width)
            # With a mask, CUDA's fused kernels want as many key heads as query heads.
            keys, values = (part.repeat_interleave(heads // layer.key_heads, dim=1) for part in keys_values)
            output = _attention(layer, query[queries].transpose(1, 2), keys, values, mask)
            attended.append(output.transpose(1, 2).reshape(queries.numel(), -1))
        return torch.cat(attended).index_select(0, self._unpadded)


def newest_slots(table: Tensor, positions: Tensor) -> Tensor:
    """[B, L], [B] → [B]: where a decode step writes each row's key and value."""
    return table.gather(1, positions[:, None])[:, 0]


def slot_table(slots: Sequence[Slots], rows: int, length: int) -> Tensor:
    """[rows, length], on the host: each row's slots, with padding to the right and below."""
    table = np.full((rows, length), PADDING_SLOT, np.int64)
    for row, own in zip(table, slots, strict=False):
        row[: len(own)] = own
    return torch.from_numpy(table)
