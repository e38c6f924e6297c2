"""Running a model with other values for its trained weights, without copying anything."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn


class Replacement(NamedTuple):
    """By module and name, not by tensor: a tied weight is in two modules, and sharding replaces the tensors."""

    parameters: dict[str, Any]  # the module's own
    name: str
    values: Tensor


def replacements_for(model: nn.Module, make: Callable[[Tensor], Tensor]) -> list[Replacement]:
    """Other values for each of a model's trained weights."""
    made = {weight: make(weight) for weight in model.parameters() if weight.requires_grad}
    return [
        Replacement(module._parameters, name, made[weight])
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight in made
    ]


@contextmanager
def swapped_in(replacements: list[Replacement]) -> Iterator[None]:
    """Inside, the model computes with these values."""
    originals = [parameters[name] for parameters, name, _ in replacements]
    try:
        for parameters, name, values in replacements:
            parameters[name] = values
        yield
    finally:
        for (parameters, name, _), original in zip(replacements, originals, strict=True):
            parameters[name] = original
