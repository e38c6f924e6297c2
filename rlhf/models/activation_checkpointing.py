"""Activation checkpointing is done here, since transformers' own needs training mode, which turns dropout on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf.models.patching import Forward, patched_forwards


def checkpoint_activations(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """A forward pass inside keeps only each block's input, and the backward pass runs the block again."""
    return patched_forwards({block: _checkpointed(block) for block in blocks if torch.is_grad_enabled()})


def _checkpointed(block: nn.Module) -> Forward:
    forward = block.forward
    # Patches such as fused LoRA are undone before the backward pass, so the recomputation must apply them again.
    patches = {layer: layer.forward for layer in block.modules() if "forward" in vars(layer)}

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        def run_block(*hidden_states: Any) -> Any:
            with patched_forwards(patches):
                return forward(*hidden_states, *args[1:], **kwargs)

        # Any other argument would come back as a new tensor, and a packing's mask would have lost its attention.
        return checkpoint(run_block, *args[:1], use_reentrant=False, preserve_rng_state=False)

    return checkpointed
