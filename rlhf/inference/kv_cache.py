"""The KV cache of one block has room to grow in place. transformers' own is copied whole at each token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer

GROWTH_TOKENS = 32  # tokens by which the buffers grow at a time


class KVCacheLayer(DynamicLayer):
    """`keys` and `values`, each [B, heads, T, width], are views of the filled part of larger buffers."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        # Under autocast rotary keys come out in fp32, as do the values of an older transformers' cache. Attention would
        # cast all of them again at each token.
        device_type = keys.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else values.dtype
        self.device = keys.device
        self.dtype = dtype
        self.is_initialized = True
        self._set_buffers([keys.to(dtype), values.to(dtype)], keys.shape[2])

    def _set_buffers(self, buffers: list[Tensor], length: int) -> None:
        self._buffers = buffers
        self.keys, self.values = (buffer[:, :, :length] for buffer in buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        buffers = self._buffers
        end = start + key_states.shape[2]
        if end > buffers[0].shape[2]:
            buffers = [
                F.pad(buffer, (0, 0, 0, end - buffers[0].shape[2] + GROWTH_TOKENS)).contiguous() for buffer in buffers
            ]
        for buffer, new in zip(buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = new
        self._set_buffers(buffers, end)
        return self.keys, self.values

    def keep(self, rows: Tensor, moved: Tensor, padding: int) -> None:
        """Go on with these rows, without their first `padding` tokens. Only the indices in `moved` get another row."""
        buffers = [buffer[:, :, padding:] for buffer in self._buffers]
        if len(rows) > len(buffers[0]):
            buffers = [buffer[rows] for buffer in buffers]
        else:
            for buffer in buffers:
                buffer[moved] = buffer[rows[moved]]
        self._set_buffers([buffer[: len(rows)] for buffer in buffers], self.get_seq_length() - padding)
