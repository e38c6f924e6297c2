"""This places a reward model's weights: on a device, sharded across the ranks, or offloaded to the CPU."""

from typing import Any

import torch
from torch import nn

from rlhf.models import model_utils
from rlhf.rewards.model_loading import load_reward_model
from rlhf.runtime import hardware, sharding
from rlhf.runtime.cpu_offload import CpuOffload
from rlhf.runtime.processes import Runtime


class RewardWeights:
    """`reward_device` is the setting of that name. Run `model` inside `offload.loaded()`."""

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
        is_sharded = reward_device == "auto" and runtime.sharded
        offloaded = {}
        for weight in filter(torch.is_floating_point, self.model.parameters()):
            values = weight.data.to(torch.float32 if weight in head_weights else dtype)
            if reward_device == "offload":
                offloaded[weight] = values
            elif is_sharded and sharding.can_shard(weight):
                offloaded[weight] = sharding.split(values, runtime)
            else:
                weight.data = values.to(self.device)
        if reward_device == "offload":  # only one block at a time is on the device
            for block in model_utils.blocks(self.model):
                block_weights = [
                    (weight, offloaded.pop(weight)) for weight in block.parameters() if weight in offloaded
                ]
                # As a decorator, the context manager is entered afresh for each call.
                block.forward = CpuOffload(self.device, block_weights).loaded()(block.forward)
        self.offload = CpuOffload(self.device, offloaded.items())
        nn.Module.to(self.model, self.device)


def _fingerprint(model: Any) -> str:
    """An adapter is hashed in its base's dtype, so that it matches whether peft or transformers applied it."""
    if not model_utils.has_adapter(model):
        return model_utils.fingerprint(model)
    dtype = model.get_input_embeddings().weight.dtype
    values = (weight.data.to(dtype) if weight.is_floating_point() else weight.data for weight in model.parameters())
    return model_utils.fingerprint(nn.ParameterList(nn.Parameter(value, requires_grad=False) for value in values))
