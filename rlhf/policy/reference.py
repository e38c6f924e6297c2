"""The reference model: the policy, with its trained weights as they were at step 0."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class SubstituteWeights:
    """Other values for a model's trained weights. The frozen ones, and all of the code, are the model's own."""

    def __init__(self, model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
        made = {parameter: make(parameter.detach()) for parameter in model.parameters() if parameter.requires_grad}
        # By module and name, not by tensor: a tied weight has two places, and sharding replaces the tensors.
        self._places: list[tuple[dict[str, Any], str, Tensor]] = [
            (module._parameters, name, made[parameter])
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in made
        ]

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, the model computes with these weights. Nothing is copied."""
        originals = [slots[name] for slots, name, _ in self._places]
        try:
            for slots, name, weight in self._places:
                slots[name] = weight
            yield
        finally:
            for (slots, name, _), original in zip(self._places, originals, strict=True):
                slots[name] = original


def reference_of(model: nn.Module) -> SubstituteWeights:
    """Take this before the first update and before a checkpoint is loaded."""
    return SubstituteWeights(model, Tensor.clone)
