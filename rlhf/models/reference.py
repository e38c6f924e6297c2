"""The reference model: the policy, with its trained weights as they were at step 0."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.models import model_utils
from rlhf.runtime import sharding
from rlhf.runtime.disk_offload import DiskOffload

Keeping = Literal["memory", "disk", "nowhere"]  # for a reference that training needs, only evaluation, or nothing


class Place(NamedTuple):
    """By module and name, not by tensor: a tied weight has two places, and sharding replaces the tensors."""

    slots: dict[str, Any]
    name: str
    values: Tensor


def places(model: nn.Module, make: Callable[[Tensor], Tensor]) -> list[Place]:
    """Other values for a model's trained weights."""
    made = {weight: make(weight) for weight in model.parameters() if weight.requires_grad}
    return [
        Place(module._parameters, name, made[weight])
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight in made
    ]


@contextmanager
def substituted(substitutes: list[Place]) -> Iterator[None]:
    """Inside, the model computes with these values. Nothing is copied."""
    originals = [slots[name] for slots, name, _ in substitutes]
    try:
        for slots, name, values in substitutes:
            slots[name] = values
        yield
    finally:
        for (slots, name, _), original in zip(substitutes, originals, strict=True):
            slots[name] = original


class Reference:
    """Make it before the first update and before a checkpoint is loaded. It is sharded if the model is."""

    def __init__(self, model: Any, compute: torch.dtype, keeping: Keeping = "memory") -> None:
        in_blocks = {weight for weight in model_utils.weights_in_blocks(model) if sharding.is_split(weight)}
        self._shelf = DiskOffload() if keeping == "disk" else None

        def copy(weight: Tensor) -> Tensor:
            values = weight.detach().to(compute if weight in in_blocks else None, copy=True)
            return self._shelf.put(values) if self._shelf else values

        kept = [] if keeping == "nowhere" else places(model, copy)
        self._in_blocks = [place for place in kept if place.slots[place.name] in in_blocks]
        self._others = self._ready = [place for place in kept if place.slots[place.name] not in in_blocks]

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Collective on entry, while the policy is gathered.

        A sharded policy's gathered blocks are mere copies, so the reference's take their place, and need no room of
        their own. Until it is gathered again, only the policy's head is of use.
        """
        with self._shelf.loaded() if self._shelf else nullcontext():
            for slots, name, values in self._in_blocks:
                slots[name].detach().copy_(sharding.joined(values))
            whole = {values: sharding.joined(values) for values in dict.fromkeys(own.values for own in self._others)}
            self._ready = [place._replace(values=whole[place.values]) for place in self._others]
            try:
                yield
            finally:
                self._ready = self._others

    def active(self) -> AbstractContextManager[None]:
        """Inside this, and `loaded`, the model is the reference."""
        return substituted(self._ready)
