"""FSDP2. Each function also takes a module or tensor that is not sharded, and then does the plain thing.

Only floating-point matrices are split. Vectors are small, and left whole they stay fp32 while a block's matrices are
gathered in half precision, which is how autocast computes with an unsharded model.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from rlhf.runtime.processes import Runtime

Rows = Tensor | list[Tensor]  # a tensor, or its consecutive pieces along the first dimension


def _mesh(runtime: Runtime) -> DeviceMesh:
    return init_device_mesh(runtime.device.type, (runtime.size,))


def can_split(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.is_floating_point()


def shard_block(block: nn.Module, runtime: Runtime) -> None:
    half = None if runtime.dtype == torch.float32 else runtime.dtype
    precision = MixedPrecisionPolicy(half, torch.float32 if half else None, cast_forward_inputs=False)
    whole_weights = {weight for weight in block.parameters() if not can_split(weight)}
    fully_shard(block, mesh=_mesh(runtime), mp_policy=precision, ignored_params=whole_weights)


def shard_root(root: nn.Module, left_whole: nn.Module, runtime: Runtime) -> None:
    """Split what is in no block, once the blocks are sharded. `root(None)` must do nothing."""
    units = _units(root)
    whole_weights = {weight for weight in root.parameters() if not can_split(weight)} | set(left_whole.parameters())
    fully_shard(root, mesh=_mesh(runtime), reshard_after_forward=False, ignored_params=whole_weights)
    # By default the backward pass prefetches by the history of forward calls, and sampling makes that history differ
    # between processes. A fixed order keeps their collectives in step.
    for previous, unit in zip(units[:1] + units, units, strict=False):
        unit.set_modules_to_backward_prefetch([previous])
    # FSDP2 takes the first module that is called for the root, and sampling calls blocks without it.
    with torch.no_grad():
        root(None)
    cast(FSDPModule, root).reshard()


def _units(module: nn.Module) -> list[FSDPModule]:
    return [part for part in module.modules() if isinstance(part, FSDPModule)]


@contextmanager
def gathered(root: nn.Module, part: nn.Module) -> Iterator[None]:
    """Collective on entry only. Inside, each process has the whole of `part`, and may call it any number of times."""
    units = [root, *_units(part)] if isinstance(root, FSDPModule) else []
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


def reduce_in_backward(root: nn.Module, reduces: bool) -> None:
    """While it is off, each process keeps its whole gradient, and the next pass that reduces sends the sum."""
    if isinstance(root, FSDPModule):
        root.set_requires_gradient_sync(reduces)


def is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def split(tensor: Tensor, runtime: Runtime) -> Tensor:
    """Every process has the same tensor, and keeps a copy of its own rows."""
    return distribute_tensor(tensor, _mesh(runtime), [Shard(0)], src_data_rank=None).clone()


def local(tensor: Tensor) -> Tensor:
    """This process's rows, sharing the tensor's memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def joined(tensor: Tensor) -> Tensor:
    """Collective: the full tensor on every process."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Collective: the full tensor on the main process's CPU. The others get an empty one, to spare their memory."""
    full = joined(tensor.detach())
    return torch.empty(0) if torch.distributed.is_initialized() and torch.distributed.get_rank() else full.cpu()


@torch.no_grad()
def fill(target: Tensor, rows: Rows) -> Tensor:
    """Copy into `target` the rows that this process holds, however they were split before. No others are read."""
    pieces, mine, start = rows if isinstance(rows, list) else [rows], local(target), 0
    if (shape := (sum(map(len, pieces)), *pieces[0].shape[1:])) != target.shape:
        raise ValueError(f"a tensor of shape {shape} cannot fill one of shape {tuple(target.shape)}")
    if isinstance(target, DTensor):  # torch.chunk's split
        start = -(-len(target) // target.device_mesh.size()) * target.device_mesh.get_local_rank()
    for piece in pieces:
        overlap = piece[max(start, 0) : max(start + len(mine), 0)]
        mine[max(-start, 0) :][: len(overlap)].copy_(overlap)
        start -= len(piece)
    return target


def reduce_gradients(parameters: Sequence[nn.Parameter], runtime: Runtime) -> None:
    """Collective: after this, each gradient is the sum over all processes."""
    for parameter in parameters:
        if parameter.grad is None:  # a process may have had no rows, or used no such expert
            parameter.grad = torch.zeros_like(parameter)
    gradients = [cast(Tensor, parameter.grad) for parameter in parameters]
    if averaged_by_fsdp := [local(gradient) for gradient in gradients if is_split(gradient)]:
        torch._foreach_mul_(averaged_by_fsdp, runtime.size)
    runtime.sum_in_place([gradient for gradient in gradients if not is_split(gradient)])


def gradient_norm(parameters: Sequence[nn.Parameter], runtime: Runtime) -> float:
    """Collective: the norm of the reduced gradients, the same number on every process."""
    squares = torch.zeros(2, device=runtime.device)  # of whole gradients, and of split ones
    for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
        # Row by row, because on a CPU one fp32 sum over a whole embedding loses the third digit.
        squares[int(is_split(gradient))] += torch.linalg.vector_norm(local(gradient), dim=-1).square().sum()
    if runtime.sharded:
        runtime.sum_in_place([squares[1:]])
    return float(squares.sum().sqrt())
