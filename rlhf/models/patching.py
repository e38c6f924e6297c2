"""A model is run with other weights or other forward functions for a while, without copying anything."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from rlhf.runtime import sharding

Forward = Callable[..., Any]


class Patch(NamedTuple):
    """Stands for `owner[key] = values`."""

    owner: MutableMapping[str, Any]
    key: str
    values: Any


@contextmanager
def patched(*patches: Patch) -> Iterator[None]:
    """Apply the patches, and undo them on exit. Unlike `mock.patch.dict`, it never touches another key."""
    originals = [(owner, key, owner.get(key)) for owner, key, _ in patches]
    try:
        for owner, key, values in patches:
            owner[key] = values
        yield
    finally:
        for owner, key, original in originals:
            if original is None:
                owner.pop(key, None)
            else:
                owner[key] = original


def patched_forwards(forwards: Mapping[nn.Module, Forward]) -> AbstractContextManager[None]:
    """Inside, each module runs its function in place of its `forward`."""
    return patched(*(Patch(vars(module), "forward", forward) for module, forward in forwards.items()))


def weight_patches(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> list[Patch]:
    """Patches that put `replace(weight)` in place of each trained weight.

    They go by module and name, because a tied weight is in two modules, and sharding replaces the tensors.
    """
    replacements = {weight: replace(weight) for weight in model.parameters() if weight.requires_grad}
    return [
        Patch(module._parameters, name, replacements[weight])
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight in replacements
    ]


@contextmanager
def written_when_gathered(
    blocks: Sequence[nn.Module], patches: Sequence[Patch], values_of: Callable[[Patch], Tensor]
) -> Iterator[None]:
    """For weights of sharded blocks. A gathered weight is only a copy, so `values_of` its patch can overwrite it.

    A weight that is gathered now is written now. Any other is written each time that FSDP2 gathers its block.
    """

    def write(own: Sequence[Patch], *_: object) -> None:
        for patch in own:
            patch.owner[patch.key].detach().copy_(values_of(patch))

    block_of = {id(module._parameters): block for block in blocks for module in block.modules()}
    later: dict[nn.Module, list[Patch]] = defaultdict(list)
    for patch in patches:
        if sharding.is_sharded(patch.owner[patch.key]):
            later[block_of[id(patch.owner)]].append(patch)
        else:
            write([patch])
    with ExitStack() as hooks:
        for block, own in later.items():
            hooks.enter_context(block.register_forward_pre_hook(partial(write, own)))  # FSDP2's own hook is first
        yield
