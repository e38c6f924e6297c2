"""The local engine is tuned for each kind of device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlhf.inference.cuda_graphs import Capture, CudaGraphs

MAX_ROWS = 256  # in one decode step


@dataclass(frozen=True)
class DeviceProfile:
    steps_per_sync: int  # decode steps between two reads by the host. A row that ends idles until the next read
    gathered_tokens: int  # how many tokens' keys and values one attention call copies out of the cache
    graphs: Callable[[], Capture] | None = None  # with these, a step has static shapes and fixed addresses


CPU = DeviceProfile(steps_per_sync=1, gathered_tokens=2**11)
MPS = DeviceProfile(steps_per_sync=8, gathered_tokens=2**15)
CUDA = DeviceProfile(steps_per_sync=8, gathered_tokens=2**15, graphs=CudaGraphs)


def profile_of(device: torch.device) -> DeviceProfile:
    return {"cpu": CPU, "mps": MPS, "cuda": CUDA}[device.type]
