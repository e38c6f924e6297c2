"""A model is run with other weights or other forward functions for a while, without copying anything."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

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
