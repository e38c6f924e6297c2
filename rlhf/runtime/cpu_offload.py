"""This keeps frozen weights on the CPU, or sharded across the ranks, while they are not in use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rlhf.runtime import sharding


class CpuOffload:
    def __init__(self, device: torch.device, weights: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`weights` are pairs: a model's weight, and its offloaded or sharded values."""
        self.device = device
        self._weights = list(weights)
        self._release()

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Inside, the weights are unsharded and on the device. If they are sharded, entering is collective."""
        try:
            for weight, values in self._weights:
                weight.data = sharding.full_tensor(values).to(self.device)
            yield
        finally:
            self._release()

    def _release(self) -> None:
        for weight, values in self._weights:
            weight.data = torch.empty(0, dtype=values.dtype, device=self.device)
