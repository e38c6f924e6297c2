"""One block's keys and values, with room to grow. transformers' own cache copies all of them at each token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer

ROOM = 32  # tokens that are added at a time


class KVCacheLayer(DynamicLayer):
    """`keys` and `values`, each [B, heads, T, width], are the used part of larger tensors."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        # Under autocast rotary keys come out in fp32, as do the values of an older transformers' cache. Attention would
        # cast all of them again at each token.
        kind = keys.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype
        self.device, self.dtype, self.is_initialized = keys.device, dtype, True
        self._use([keys.to(dtype), values.to(dtype)], keys.shape[2])

    def _use(self, stores: list[Tensor], length: int) -> None:
        self._stores = stores
        self.keys, self.values = (store[:, :, :length] for store in stores)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, stores = self.get_seq_length(), self._stores
        end = start + key_states.shape[2]
        if end > stores[0].shape[2]:
            stores = [F.pad(store, (0, 0, 0, end - stores[0].shape[2] + ROOM)).contiguous() for store in stores]
        for store, new in zip(stores, (key_states, value_states), strict=True):
            store[:, :, start:end] = new
        self._use(stores, end)
        return stores[0][:, :, :end], stores[1][:, :, :end]

    def keep(self, rows: Tensor, moved: Tensor, padding: int) -> None:
        """Go on with these rows, without their first `padding` tokens. Only the places in `moved` get another row."""
        stores = [store[:, :, padding:] for store in self._stores]
        if len(rows) > len(stores[0]):
            stores = [store[rows] for store in stores]
        else:
            for store in stores:
                store[moved] = store[rows[moved]]
        self._use([store[: len(rows)] for store in stores], self.get_seq_length() - padding)


def moved_places(rows: Tensor) -> Tensor:
    return (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
