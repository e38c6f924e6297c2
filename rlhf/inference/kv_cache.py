"""The KV cache is paged, with one token to a page. A page is called a slot.

Rows that begin alike hold the same slots, and a row holds none for tokens that it has yet to reach.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlhf.inference.arena import Arena, aligned

Slots = NDArray[np.int64]  # the slot of each of a row's tokens, by position

NO_SLOTS: Slots = np.zeros(0, np.int64)
PADDING_SLOT = 0  # no row holds it, so padding may read and write it


class SlotAllocator:
    """Counts the holders of each slot. It hands out new slots only when no freed one is left."""

    def __init__(self) -> None:
        self._holders = np.ones(1, np.int32)
        self._free: list[int] = []
        self.high_water = 1  # every slot so far is below this

    @property
    def used(self) -> int:
        return self.high_water - len(self._free)

    def extended(self, slots: Slots, length: int) -> Slots:
        """These slots, with more at the end to make up `length`."""
        count = length - len(slots)
        if count <= 0:
            return slots
        new = self._free[-count:]
        del self._free[-count:]
        start = self.high_water
        self.high_water += count - len(new)
        new += range(start, self.high_water)
        if self.high_water > len(self._holders):
            self._holders = np.pad(self._holders, (0, self.high_water))
        self._holders[new] = 1
        return np.concatenate([slots, new])

    def shared(self, slots: Slots) -> Slots:
        self._holders[slots] += 1
        return slots

    def release(self, slots: Slots) -> None:
        self._holders[slots] -= 1
        self._free += slots[self._holders[slots] == 0].tolist()


class KVCache:
    """`layers` has a tensor [slots, width] for each attention layer. A slot holds a token's keys, then its values."""

    def __init__(self, widths: Mapping[int, int], dtype: torch.dtype, device: torch.device) -> None:
        self._widths = widths
        self._dtype = dtype
        self._device = device
        self.slot_bytes = sum(widths.values()) * dtype.itemsize
        self.release()

    def release(self) -> None:
        self.layers: dict[int, Tensor] = {}
        self.capacity = 0

    def grow(self, capacity: int) -> None:
        """Allocate this many slots, and keep the contents of the present ones."""
        sizes = (aligned(capacity * width * self._dtype.itemsize) for width in self._widths.values())
        arena = Arena(sum(sizes), self._device)
        for index, width in self._widths.items():
            # On a CPU, fresh pages cost far less to fault in together than a few at each step.
            layer = arena.empty((capacity, width), self._dtype).zero_()
            if self.capacity:
                layer[: self.capacity] = self.layers[index]
            self.layers[index] = layer
        self.capacity = capacity
