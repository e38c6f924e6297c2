"""FSDP2. Each function also takes a module or tensor that is not sharded, and then does the plain thing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rlhf.runtime.processes import Runtime


def shard(root: nn.Module, blocks: Sequence[nn.Module], runtime: Runtime) -> None:
    """Split each block, then the rest, over the processes. `root(None)` must do nothing."""
    mesh = init_device_mesh(runtime.device.type, (runtime.size,))
    units = [cast(FSDPModule, fully_shard(block, mesh=mesh)) for block in blocks]
    fully_shard(root, mesh=mesh, reshard_after_forward=False)
    # By default the backward pass prefetches by the history of forward calls, and sampling makes that history differ
    # between processes. A fixed order keeps their collectives in step.
    for previous, unit in zip(units[:1] + units, units, strict=False):
        unit.set_modules_to_backward_prefetch([previous])
    # FSDP2 takes the first module that is called for the root, and sampling calls blocks without it.
    with torch.no_grad():
        root(None)
    cast(FSDPModule, root).reshard()


@contextmanager
def gathered(root: nn.Module) -> Iterator[None]:
    """Collective on entry only. Inside, each process has whole weights, and may call any part any number of times."""
    units = [module for module in root.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    try:
        yield
    finally:
        # Weights left gathered would go stale at the next optimiser step.
        for unit in units:
            unit.set_reshard_after_forward(unit is not root, recurse=False)
            unit.reshard()


def local(tensor: Tensor) -> Tensor:
    """This process's shard, sharing the tensor's memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Collective: the full tensor on the main process's CPU. The others get an empty one, to spare their memory."""
    tensor = tensor.detach()
    full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return torch.empty(0) if torch.distributed.is_initialized() and torch.distributed.get_rank() else full.cpu()


def placed_like(full: Tensor, model: Tensor) -> Tensor:
    """A copy of a full tensor, on the device of `model` and split as it is."""
    full = full.to(model.device, copy=True)
    if isinstance(model, DTensor):
        return distribute_tensor(full, model.device_mesh, model.placements, src_data_rank=None)
    return full


def reduce_gradients(parameters: Sequence[nn.Parameter], runtime: Runtime) -> None:
    """Collective: after this, each gradient is the sum over all processes."""
    for parameter in parameters:
        if parameter.grad is None:  # a process may have had no rows, or used no such expert
            parameter.grad = torch.zeros_like(parameter)
    gradients = [local(cast(Tensor, parameter.grad)) for parameter in parameters]
    if runtime.sharded:
        torch._foreach_mul_(gradients, runtime.size)  # FSDP2 has averaged them
    else:
        runtime.sum_in_place(gradients)


def gradient_norm(parameters: Sequence[nn.Parameter], runtime: Runtime) -> float:
    """Collective: the norm of the reduced gradients, the same number on every process."""
    gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    # Row by row, because on a CPU one fp32 sum over a whole embedding loses the third digit.
    squares = torch.stack([torch.linalg.vector_norm(gradient, dim=-1).square().sum() for gradient in gradients]).sum()
    if runtime.sharded:
        runtime.sum_in_place([squares])
    return float(squares.sqrt())
