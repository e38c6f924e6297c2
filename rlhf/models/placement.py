"""A model moves to its device a block at a time, so that a sharded run never holds a copy of all of it."""

import copy
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models import model_utils
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime


def storage_dtype(weight: Tensor, under_adapter: bool, compute: torch.dtype) -> torch.dtype:
    """The dtype in which a weight is stored. Trained weights are fp32, so that small updates are not rounded away.

    Only a frozen base under an adapter stays in half precision. Any other model is saved whole, and stock transformers
    would load one of mixed dtypes in the lower one.
    """
    stays = not weight.is_floating_point() or (under_adapter and not weight.requires_grad and weight.dtype == compute)
    return weight.dtype if stays else torch.float32


def move(part: nn.Module, under_adapter: bool, runtime: Runtime, only_multiplied: Container[Tensor] = ()) -> None:
    """Move weights to the device, each in its storage dtype. Those that are `only_multiplied` get the run's."""
    for weight in part.parameters():
        dtype = runtime.dtype if weight in only_multiplied else storage_dtype(weight, under_adapter, runtime.dtype)
        if dtype != weight.dtype:
            weight.data = weight.data.to(runtime.device, dtype)
    nn.Module.to(part, runtime.device)  # transformers' own `to` refuses some quantised models


def place(model: Any, runtime: Runtime) -> None:
    """Move the model to the device. In a sharded run this shards the blocks, and `shard_root` later shards the rest."""
    under_adapter = model_utils.has_adapter(model)

    for block in model_utils.blocks(model):
        move(block, under_adapter, runtime)
        if runtime.sharded:
            sharding.shard_block(block, runtime)
    move(model, under_adapter, runtime)


def copy_sharing_frozen(model: Any, will_be_sharded: bool) -> Any:
    """A copy that shares the model's frozen weights.

    Sharding copies each weight that it splits, so those start as views too.
    """
    reused: dict[int, Any] = {}
    for weight in model.parameters():
        if will_be_sharded and sharding.can_shard(weight):
            reused[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
        elif not weight.requires_grad:
            reused[id(weight)] = weight
    return copy.deepcopy(model, reused)
