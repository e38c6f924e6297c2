"""Attention for rows that go on from the same prompts, on a CPU. There a step mostly waits for the cache to be read.

Each prompt's keys and values are stored and read once for all of its rows. G is prompts, P the longest's tokens, B
rows, K the heads that have keys, and R the query heads that share one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Unlike the public function, it also gives each softmax's log-denominator, by which two parts are weighed.
_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def gains_from_sharing(owners: Tensor, prompts: int) -> bool:
    """`owners` [B] is each row's prompt. Groups are padded to the largest, so very unequal ones would lose."""
    return 2 * prompts <= len(owners) and prompts * int(owners.bincount().max()) <= 2 * len(owners)


class SharedPrompts:
    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]], mask: Tensor) -> None:
        """Each block's keys and values [G, K, P, width], and their mask [G, P], padded on the left."""
        self.layers = list(layers)
        self._mask = layers[0][1].new_zeros(mask.shape).masked_fill(mask == 0, -torch.inf)[:, None, None]
        self._owners = torch.arange(len(mask))  # [B]: each row's prompt

    def keep(self, rows: Tensor) -> None:
        live, self._owners = self._owners[rows].unique(return_inverse=True)
        if len(live) < len(self._mask):
            padding = int(self._mask[live].isinf().sum(-1).min())
            self._mask = self._mask[live, ..., padding:]
            for index, (keys, values) in enumerate(self.layers):
                self.layers[index] = keys[live, :, padding:], values[live, :, padding:]
        self._ranks = (self._owners[:, None] == self._owners).tril(-1).sum(1)  # [B]: among the rows of its prompt
        self._largest_group = int(self._ranks.max()) + 1

    def attention(self) -> Callable[..., Tensor]:
        """For one step: to be called by each block in turn, with the keys and values that follow the prompts."""
        layers = iter(self.layers)
        return lambda *own, **options: self._attended(next(layers), *own, **options)

    def _attended(
        self, shared: Sequence[Tensor], query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, **_: Any
    ) -> Tensor:
        heads, places = shared[0].shape[1], (self._owners, slice(None), self._ranks)
        key, value = (own[:, :: own.shape[1] // heads] for own in (key, value))  # transformers may have repeated them
        queries = query.to(value.dtype).reshape(len(query), heads, -1, query.shape[-1])  # [B, K, R, width]
        grouped = queries.new_zeros(len(self._mask), heads, self._largest_group, *queries.shape[2:])
        grouped[places] = queries
        of_prompts = _attend(grouped.flatten(2, 3), *shared, attn_mask=self._mask, scale=scale)
        early, early_weight = (part.unflatten(2, (self._largest_group, -1))[places] for part in of_prompts)
        late, late_weight = _attend(queries, key, value, scale=scale)
        attended = early.float().lerp_(late.float(), (late_weight - early_weight).sigmoid_()[..., None])
        return attended.to(value.dtype).reshape(query.shape)
