"""An arena is one block of memory, from which tensors are cut in order.

It lets the engine give its memory back between rollouts and keep its CUDA graphs: if the block returns at the same
address, so does every tensor in it.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

ALIGNMENT = 256  # bytes, as cuBLAS's fastest kernels want


def aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


class Arena:
    def __init__(self, size: int, device: torch.device) -> None:
        self.block = allocate(size, device)
        self._used = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        start = self._used
        size = math.prod(shape) * dtype.itemsize
        self._used += aligned(size)
        return self.block[start : start + size].view(dtype).view(*shape)

    def rewind(self) -> None:
        """Cut the next tensors from the start again, over the earlier ones."""
        self._used = 0


def allocate(size: int, device: torch.device) -> Tensor:
    """CUDA's caching allocator gives a freed block only to the stream that allocated it, until memory runs short.

    So with a stream of its own, an arena gets the same block again, unless the learner has needed that memory.
    """
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    with torch.cuda.stream(_own_stream(device)):
        return torch.empty(size, dtype=torch.uint8, device=device)


@cache
def _own_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
