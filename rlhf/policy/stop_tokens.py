"""Whether the trained weights can teach the model to stop."""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from rlhf.errors import UsageError
from rlhf.policy.log_probs import CHUNK_ELEMENTS
from rlhf.policy.network import Network

# Two rows of the output layer count as one if they are this near, as a share of the usual distance between rows.
SAME_ROW = 0.05


@torch.no_grad()
def refuse_unreachable(network: Network, tokenizer: Any, wanted: Iterable[int], stop_ids: Collection[int]) -> None:
    """Call while the weights are whole. `wanted` are those of `stop_ids` that the model is meant to learn.

    A base model's turn markers were often never trained, and share their row of the output layer with the reserved
    tokens. Whatever the blocks compute, all of these then get the same probability.
    """
    head = network.output_layer
    if any(weight.requires_grad for weight in head.parameters()) or not head.weight.is_floating_point():
        return
    rows = head.weight
    ends = [id for id in stop_ids if id < len(rows)]
    for token in wanted:
        chunks = rows.split(max(CHUNK_ELEMENTS // rows.shape[1], 1))
        distances = torch.cat([(chunk.float() - rows[token].float()).norm(dim=1) for chunk in chunks])
        is_twin = distances <= SAME_ROW * distances.median()
        is_twin[ends] = False
        if is_twin.any():
            name = next(name for name, module in network.model.named_modules() if module is head).rpartition(".")[2]
            raise UsageError(
                f"The stop token {tokenizer.decode([token])!r} is untrained: the output layer cannot tell it from "
                f"{int(is_twin.sum())} other tokens, and is frozen, so the model could not learn to stop. Train that "
                f"layer too (with LoRA, set lora.modules_to_save to [{name}]), or use a chat_template that ends a turn "
                "with the eos_token."
            )
