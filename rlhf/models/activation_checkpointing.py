"""Activation checkpointing. transformers' own works only in training mode, which would turn dropout on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf.models import model_utils


def checkpoint_activations(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """A forward pass inside keeps only each block's input, and the backward pass runs the block again."""
    return model_utils.overridden({block: _checkpointed(block) for block in blocks if torch.is_grad_enabled()})


def _checkpointed(block: nn.Module) -> model_utils.Forward:
    """By the time of the backward pass, whatever now overrides the block's layers is gone."""
    forward, inside = block.forward, {part: part.forward for part in block.modules() if "forward" in vars(part)}

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        def as_now(*states: Any) -> Any:
            with model_utils.overridden(inside):
                return forward(*states, *args[1:], **kwargs)

        # Any other argument would come back as a new tensor, and a packing's mask would have lost its attention.
        return checkpoint(as_now, *args[:1], use_reentrant=False, preserve_rng_state=False)

    return checkpointed
