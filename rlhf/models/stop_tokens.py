"""A stop token that the trained weights could never learn to produce is refused before training."""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from rlhf.config.model import ModelSettings
from rlhf.errors import UsageError
from rlhf.models import model_utils
from rlhf.models.log_probs import CHUNK_ELEMENTS
from rlhf.models.lora import trains_layer

# Two rows of the output layer count as one if they are this near, as a share of the usual distance between rows.
SAME_ROW = 0.05


@torch.no_grad()
def refuse_unreachable(
    model: Any, settings: ModelSettings, tokenizer: Any, wanted: Iterable[int], stop_ids: Collection[int]
) -> None:
    """Check `wanted`, which are those of `stop_ids` that the model is meant to learn. The weights must be gathered.

    A base model's turn markers were often never trained, and share their row of the output layer with the reserved
    tokens. Whatever the blocks compute, all of these then get the same probability.
    """
    head = model.get_output_embeddings()
    if head is None or not head.weight.is_floating_point():
        return
    name = next(name for name, module in model.named_modules() if module is head)
    if model_utils.has_adapter(model):
        is_trained = type(head).__module__.startswith("peft.")
    elif settings.lora.rank:
        is_trained = trains_layer(settings.lora, name)
    else:
        is_trained = not settings.top_layers
    if is_trained:
        return
    rows = head.weight
    stop_rows = [id for id in stop_ids if id < len(rows)]
    chunks = rows.split(max(CHUNK_ELEMENTS // rows.shape[1], 1))
    for token in (id for id in wanted if id in stop_rows):
        distances = torch.cat([(chunk.float() - rows[token].float()).norm(dim=1) for chunk in chunks])
        is_duplicate = distances <= SAME_ROW * distances.median()
        is_duplicate[stop_rows] = False
        if is_duplicate.any():
            raise UsageError(
                f"The stop token {tokenizer.decode([token])!r} is untrained: the output layer cannot tell it from "
                f"{int(is_duplicate.sum())} other tokens, and is frozen, so the model could not learn to stop. Train "
                f"that layer too (with LoRA, set lora.modules_to_save to [{name.rpartition('.')[2]}]), or use a "
                "chat_template that ends a turn with the eos_token."
            )
