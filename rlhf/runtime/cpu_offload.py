"""Frozen weights that are off the device, or split between the processes, while they are not in use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rlhf.runtime import sharding


class CpuOffload:
    def __init__(self, device: torch.device, weights: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        """`weights` are pairs: a model's weight, and its values as they are to be kept."""
        self.device, self._weights = device, list(weights)
        self._empty()

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Inside, the weights are whole and on the device. Collective on entry, if they are split."""
        try:
            for weight, kept in self._weights:
                weight.data = sharding.joined(kept).to(self.device)
            yield
        finally:
            self._empty()

    def _empty(self) -> None:
        for weight, kept in self._weights:
            weight.data = torch.empty(0, dtype=kept.dtype, device=self.device)
