"""This places a reward model's weights: on a device, sharded across the ranks, or offloaded to the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models import model_utils
from rlhf.models.patching import patched_forwards
from rlhf.rewards.block_by_block import run_block_by_block
from rlhf.rewards.model_loading import load_reward_model
from rlhf.runtime import hardware, memory, sharding
from rlhf.runtime.cpu_offload import CpuOffload
from rlhf.runtime.processes import Runtime

PASSES_AT_ONCE = 32  # the hidden states of so many micro-batches wait on the device between two blocks


class RewardWeights:
    """`reward_device` is the setting of that name. Call `run` inside `offload.loaded()`."""

    def __init__(self, name: str, trust_remote_code: bool, reward_device: str, runtime: Runtime) -> None:
        self.device = runtime.device
        if reward_device not in ("auto", "offload"):
            self.device = hardware.named_device(reward_device, "reward_device")
        dtype = runtime.dtype
        if self.device.type != runtime.device.type:
            dtype = hardware.DTYPES[hardware.choose_precision("auto", self.device)]
        self.model: Any = load_reward_model(name, trust_remote_code, dtype)
        self.fingerprint = _fingerprint(self.model.requires_grad_(False))

        heads = [module for module in self.model.children() if module is not self.model.base_model]
        for head in heads:  # a head runs in fp32, since a half-precision score has under three significant digits
            head.register_forward_pre_hook(lambda _, inputs: tuple(tensor.float() for tensor in inputs))
        head_weights = {weight for head in heads for weight in head.parameters()}
        self.is_sharded = reward_device == "auto" and runtime.sharded
        offloaded = {}
        for weight in filter(torch.is_floating_point, self.model.parameters()):
            values = weight.data.to(torch.float32 if weight in head_weights else dtype)
            if reward_device == "offload":
                offloaded[weight] = values
            elif self.is_sharded and sharding.can_shard(weight):
                offloaded[weight] = sharding.split(values, runtime)
            else:
                weight.data = values.to(self.device)
        self._block_offloads = {  # only one block at a time is on the device
            block: CpuOffload(self.device, [(w, offloaded.pop(w)) for w in block.parameters() if w in offloaded])
            for block in (model_utils.blocks(self.model) if reward_device == "offload" else ())
        }
        self._runs_block_by_block: bool | None = None  # it is checked on the first micro-batch
        self.offload = CpuOffload(self.device, offloaded.items())
        nn.Module.to(self.model, self.device)

    def run(self, passes: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
        """The result of each pass, which calls the model on a micro-batch."""
        if not self._block_offloads or len(passes) == 1 or not self._can_run_block_by_block(passes[-1]):
            return self._run_one_by_one(passes)
        rounds = (passes[start : start + PASSES_AT_ONCE] for start in range(0, len(passes), PASSES_AT_ONCE))
        return [result for own in rounds for result in run_block_by_block(own, self._block_offloads)]

    def _run_one_by_one(self, passes: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
        # As a decorator, the context manager is entered afresh for each call.
        loading = {block: offload.loaded()(block.forward) for block, offload in self._block_offloads.items()}
        with patched_forwards(loading):
            return [run() for run in passes]

    def _can_run_block_by_block(self, one_pass: Callable[[], Tensor]) -> bool:
        """It cannot if a block reads more of the earlier ones than the output of the last."""
        if self._runs_block_by_block is None:
            (expected,) = self._run_one_by_one([one_pass])
            try:
                (found,) = run_block_by_block([one_pass], self._block_offloads)
                self._runs_block_by_block = torch.allclose(found, expected)
            except Exception as error:  # an architecture that we have never seen may fail in any way
                if memory.is_out_of_memory(error):
                    raise
                self._runs_block_by_block = False
        return self._runs_block_by_block


def _fingerprint(model: Any) -> str:
    """An adapter is hashed in its base's dtype, so that it matches whether peft or transformers applied it."""
    if not model_utils.has_adapter(model):
        return model_utils.fingerprint(model)
    dtype = model.get_input_embeddings().weight.dtype
    values = (weight.data.to(dtype) if weight.is_floating_point() else weight.data for weight in model.parameters())
    return model_utils.fingerprint(nn.ParameterList(nn.Parameter(value, requires_grad=False) for value in values))
