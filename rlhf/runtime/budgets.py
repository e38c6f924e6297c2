"""How much of a device's memory the KV cache and a micro-batch take, and what happens when that was too much."""

import logging
import math
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from rlhf.runtime import memory, sharding
from rlhf.runtime.memory import GB

log = logging.getLogger(__name__)

Item = TypeVar("Item")

CPU_TOKENS = 768  # a CPU's matmuls gain little from more rows
GPU_TOKENS = 4096  # where the free memory is unknown
CUDA_TOKEN_RANGE = (1024, 16384)
FEWEST_TOKENS = 32
TRAINING_BYTES = 12  # for each trained weight: its gradient and Adam's two moments, which exist only after a step


def training_bytes(module: nn.Module) -> int:
    """What this process has yet to allocate in order to train the module, besides activations."""
    trained = (sharding.local_shard(weight) for weight in module.parameters() if weight.requires_grad)
    return TRAINING_BYTES * sum(map(torch.numel, trained))


def spare_bytes(device: torch.device, still_needed: int) -> int | None:
    """What this process will have left on a CUDA device.

    Elsewhere it is None. Other programs change the free memory there all the time, and a default must not follow them.
    """
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached - still_needed


def sampler_budget(setting_gb: float | None, capacity: int, spare: int | None) -> int:
    """In bytes. The default is a whole number of GB, so that it is the same when a run resumes."""
    if setting_gb:
        return int(setting_gb * GB)
    return capacity // 5 if spare is None else max(spare // 2 // GB, 1) * GB


class MicroBatchSize:
    """The tokens of a micro-batch. `setting` is `micro_batch_tokens`."""

    def __init__(self, setting: int | None, device_type: str) -> None:
        self._setting = setting
        self.tokens = setting or (CPU_TOKENS if device_type == "cpu" else GPU_TOKENS)
        self.agreed_tokens = self.tokens  # the same on every rank, even after one has run out of memory

    def fit(self, token_bytes: int, spare: int | None) -> None:
        """Unless it is set, take the power of two whose activations fill at most a third of the spare memory.

        `spare` must be the same on every rank.
        """
        if self._setting is None and spare is not None:
            fewest, most = CUDA_TOKEN_RANGE
            self.tokens = self.agreed_tokens = min(2 ** int(math.log2(max(spare / 3 / token_bytes, fewest))), most)

    def shrinking(self, work: Callable[[], Item]) -> Item:
        """Run `work`, and again with half the tokens while it runs out of memory. It must call no collective."""
        before = self.tokens
        while True:
            try:
                result = work()
            except Exception as error:
                if not memory.is_out_of_memory(error) or self.tokens // 2 < FEWEST_TOKENS:
                    self.tokens = before  # the size was not the cause
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the tensors
                self.tokens //= 2
                continue
            if self.tokens < before:
                log.warning(
                    f"Micro-batches of {before} tokens ran out of memory, so the run goes on with {self.tokens}. "
                    "That changes only the rounding."
                )
            return result
