"""This shards models with FSDP2. Each function also accepts a module or a tensor that is not sharded.

Only floating-point matrices are sharded. Vectors are small, and left replicated they stay fp32 while a block's matrices
are gathered in half precision, which is how autocast computes with an unsharded model.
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
    return init_device_mesh(runtime.device.type, (runtime.world_size,))


def can_shard(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.is_floating_point()


def shard_block(block: nn.Module, runtime: Runtime) -> None:
    half = None if runtime.dtype == torch.float32 else runtime.dtype
    precision = MixedPrecisionPolicy(half, torch.float32 if half else None, cast_forward_inputs=False)
    replicated = {weight for weight in block.parameters() if not can_shard(weight)}
    fully_shard(block, mesh=_mesh(runtime), mp_policy=precision, ignored_params=replicated)


def shard_root(root: nn.Module, left_whole: nn.Module, runtime: Runtime) -> None:
    """Shards the weights outside the blocks, once the blocks are sharded. `root(None)` must do nothing."""
    units = _units(root)
    replicated = {weight for weight in root.parameters() if not can_shard(weight)} | set(left_whole.parameters())
    fully_shard(root, mesh=_mesh(runtime), reshard_after_forward=False, ignored_params=replicated)
    # By default the backward pass prefetches by the history of forward calls, and sampling makes that history differ
    # between ranks. A fixed order keeps their collectives in step.
    for previous, unit in zip(units[:1] + units, units, strict=False):
        unit.set_modules_to_backward_prefetch([previous])
    # FSDP2 takes the first module that is called for the root, and sampling calls blocks without it.
    with torch.no_grad():
        root(None)
    cast(FSDPModule, root).reshard()


def _units(module: nn.Module) -> list[FSDPModule]:
    return [part for part in module.modules() if isinstance(part, FSDPModule)]


@contextmanager
def gathered(root: nn.Module, part: nn.Module, by_block: bool = False) -> Iterator[None]:
    """Collective on entry only: all-gathers `part`, which each rank may then call any number of times.

    With `by_block`, each block is gathered only while it runs. Then every call is collective.
    """
    units = [root, *_units(part)] if isinstance(root, FSDPModule) else []
    for unit in units[: 1 if by_block else None]:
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
    """While this is off, each rank accumulates a full gradient, and the next pass that reduces sends the sum."""
    if isinstance(root, FSDPModule):
        root.set_requires_gradient_sync(reduces)


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def split(tensor: Tensor, runtime: Runtime) -> Tensor:
    """Every rank passes the same tensor, and keeps a copy of its own shard."""
    return distribute_tensor(tensor, _mesh(runtime), [Shard(0)], src_data_rank=None).clone()


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's shard, which shares the tensor's memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Collective: returns the full tensor on every rank."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gather_to_main(tensor: Tensor) -> Tensor:
    """Collective: returns the full tensor on rank 0's CPU. The other ranks get an empty one, to save memory."""
    full = full_tensor(tensor.detach())
    return torch.empty(0) if torch.distributed.is_initialized() and torch.distributed.get_rank() else full.cpu()


@torch.no_grad()
def fill(target: Tensor, rows: Rows) -> Tensor:
    """Copies this rank's rows into `target`, however they were sharded before. No other rows are read."""
    pieces = rows if isinstance(rows, list) else [rows]
    shard = local_shard(target)
    start = 0
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    if shape != target.shape:
        raise ValueError(f"a tensor of shape {shape} cannot fill one of shape {tuple(target.shape)}")
    if isinstance(target, DTensor):
        rows_per_rank = -(-len(target) // target.device_mesh.size())  # rounded up, as torch.chunk does
        start = rows_per_rank * target.device_mesh.get_local_rank()
    for piece in pieces:  # `start` is the shard's first row, counted from the start of this piece
        overlap = piece[max(start, 0) : max(start + len(shard), 0)]
        shard[max(-start, 0) :][: len(overlap)].copy_(overlap)
        start -= len(piece)
    return target


def reduce_gradients(parameters: Sequence[nn.Parameter], runtime: Runtime) -> None:
    """Collective: makes each gradient the sum over all ranks."""
    for parameter in parameters:
        if parameter.grad is None:  # a rank may have had no rows, or routed no token to this expert
            parameter.grad = torch.zeros_like(parameter)
    gradients = [cast(Tensor, parameter.grad) for parameter in parameters]
    if averaged_by_fsdp := [local_shard(gradient) for gradient in gradients if is_sharded(gradient)]:
        torch._foreach_mul_(averaged_by_fsdp, runtime.world_size)
    runtime.sum_in_place([gradient for gradient in gradients if not is_sharded(gradient)])


def gradient_norm(parameters: Sequence[nn.Parameter], runtime: Runtime) -> float:
    """Collective: returns the norm of the reduced gradients, which is the same on every rank."""
    squares = torch.zeros(2, device=runtime.device)  # the sums for the replicated gradients and for the sharded ones
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            # Sum row by row, because on a CPU one fp32 sum over a whole embedding loses the third digit.
            squares[int(is_sharded(gradient))] += torch.linalg.vector_norm(local_shard(gradient), dim=-1).square().sum()
    if runtime.sharded:
        runtime.sum_in_place([squares[1:]])
    return float(squares.sum().sqrt())
