"""Where a reward model's weights are, while it scores and in between."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models import model_utils
from rlhf.rewards.checkpoint import load_reward_model
from rlhf.runtime import hardware, sharding
from rlhf.runtime.cpu_offload import CpuOffload
from rlhf.runtime.processes import Runtime


class RewardWeights:
    """`where` is the `reward_device` setting. Run `model` inside `offload.fetched()`."""

    def __init__(self, name: str, trust_remote_code: bool, where: str, runtime: Runtime) -> None:
        self.device = runtime.device if where in ("auto", "offload") else hardware.named_device(where, "reward_device")
        elsewhere = self.device.type != runtime.device.type
        dtype = hardware.DTYPES[hardware.choose_precision("auto", self.device)] if elsewhere else runtime.dtype
        self.model: Any = load_reward_model(name, trust_remote_code, dtype)
        self.fingerprint = _fingerprint(self.model.requires_grad_(False))

        heads = [part for part in self.model.children() if part is not self.model.base_model]
        for head in heads:  # a half-precision score has under three digits
            head.register_forward_pre_hook(lambda _, inputs: tuple(tensor.float() for tensor in inputs))
        in_heads = {weight for head in heads for weight in head.parameters()}
        splits, kept = where == "auto" and runtime.sharded, {}
        for weight in filter(torch.is_floating_point, self.model.parameters()):
            values = weight.data.to(torch.float32 if weight in in_heads else dtype)
            if where == "offload":
                kept[weight] = values
            elif splits and sharding.can_split(weight):
                kept[weight] = sharding.split(values, runtime)
            else:
                weight.data = values.to(self.device)
        for block in model_utils.blocks(self.model) if where == "offload" else ():
            own = [(weight, kept.pop(weight)) for weight in block.parameters() if weight in kept]
            block.forward = _fetching(block.forward, CpuOffload(self.device, own))
        self.offload = CpuOffload(self.device, kept.items())
        nn.Module.to(self.model, self.device)


def _fingerprint(model: Any) -> str:
    """An adapter counts in its base's precision, so it is the same whether peft or transformers has applied it."""
    if not model_utils.has_adapter(model):
        return model_utils.fingerprint(model)
    stored = model.get_input_embeddings().weight.dtype
    values = (weight.data.to(stored) if weight.is_floating_point() else weight.data for weight in model.parameters())
    return model_utils.fingerprint(nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in values))


def _fetching(forward: Callable[..., Tensor], offload: CpuOffload) -> Callable[..., Tensor]:
    def with_weights(*arguments: Any, **keywords: Any) -> Tensor:
        with offload.loaded():
            return forward(*arguments, **keywords)

    return with_weights
