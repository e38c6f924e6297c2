"""Whether a model in memory still is the checkpoint that it was loaded from, and that its adapter will name."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf.errors import UsageError
from rlhf.models import pretrained
from rlhf.models.saved_adapter import CHANGE_THE_BASE

PEFT_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")

# Keys of a config that say how the model is stored, run or trained, or whose effect is seen in the weights.
LEAVES_THE_LOGITS = re.compile(
    r"_.*|transformers_version|architectures|auto_map|(torch_)?dtype|quantization_config|use_cache|return_dict"
    r"|output_(attentions|hidden_states|router_logits)|gradient_checkpointing|pretraining_tp|chunk_size_feed_forward"
    r"|.*_token_id|id2label|label2id|problem_type|initializer_range|.*(dropout|drop|jitter).*|.*_loss_coef"
    r"|vocab_size|tie_word_embeddings"
)


class Changes(NamedTuple):
    """The names of what differs."""

    in_embeddings: list[str]  # an adapter can carry these
    elsewhere: list[str]


def base_changes(model: Any, name: str, revision: str | None, adapter: Any, trust_remote_code: bool) -> Changes:
    """`model` is a transformers model, and `adapter` peft's config of any adapter that is already in it."""
    changes = Changes([], [])
    if getattr(adapter, "layer_replication", None):  # its blocks have other numbers than the checkpoint's
        return changes
    try:
        checkpoint = pretrained.load_weights(
            type(model), name, "base", trust_remote_code, revision=revision, allow_unused=True, dtype="auto"
        )
    except UsageError:  # there is nothing to compare with, and whoever loads the adapter must bring the base
        return changes
    embeddings = (checkpoint.get_input_embeddings(), checkpoint.get_output_embeddings())
    in_embeddings = tuple(f"{key}." for key, module in checkpoint.named_modules() if module in embeddings)
    for key in _changed_weights(model, checkpoint, adapter):
        (changes.in_embeddings if key.startswith(in_embeddings) else changes.elsewhere).append(key)
    changes.elsewhere.extend(_changed_settings(model.config.to_dict(), checkpoint.config.to_dict()))
    return changes


def rescaled_layer(model: Any, adapter: Any) -> str | None:
    """The first LoRA layer whose scale is not the one that its saved config would give it, as after `set_scale`."""
    if getattr(adapter, "peft_type", None) != "LORA":
        return None
    for key, layer in model.named_modules():
        for name in layer.active_adapters if hasattr(layer, "lora_alpha") else ():
            if rank := layer.r.get(name):
                scale = layer.lora_alpha[name] / (math.sqrt(rank) if adapter.use_rslora else rank)
                if not math.isclose(layer.scaling[name], scale):
                    return key
    return None


def _changed_settings(own: dict[str, Any], stored: dict[str, Any]) -> Iterator[str]:
    """Of two configs. A multimodal one has another for each of its parts."""
    has_plain_rope = (stored.get("rope_parameters") or {}).get("rope_type") == "default"
    for key, value in stored.items():
        if LEAVES_THE_LOGITS.fullmatch(key) or (key == "max_position_embeddings" and has_plain_rope):
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(own.get(key), dict):
            yield from _changed_settings(own[key], value)
        elif own.get(key) != value:
            yield key


def _changed_weights(model: Any, checkpoint: Any, adapter: Any) -> Iterator[str]:
    weights = {PEFT_WRAPPERS.sub("", key): weight for key, weight in model.named_parameters(remove_duplicate=False)}
    # peft makes these changes again when it loads the adapter.
    is_initialised = str(getattr(adapter, "init_lora_weights", "")).lower().startswith(CHANGE_THE_BASE)
    adapted = {PEFT_WRAPPERS.sub("", key) for key, _ in model.named_parameters() if ".base_layer." in key}
    trains_biases = getattr(adapter, "bias", "none") != "none"
    for key, stored in checkpoint.named_parameters(remove_duplicate=False):
        if (is_initialised and key in adapted) or (trains_biases and key.endswith("bias")):
            continue
        if key not in weights or not _is_copy(weights[key], stored.detach()):
            yield key


@torch.no_grad()
def _is_copy(weight: Tensor, stored: Tensor) -> bool:
    """In any precision that it may have been loaded in."""
    dtypes = dict.fromkeys((stored.dtype, torch.bfloat16, torch.float16))
    if (state := getattr(weight, "quant_state", None)) and stored.is_floating_point():
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        def in_four_bits(values: Tensor) -> Tensor:
            options = {"blocksize": state.blocksize, "quant_type": state.quant_type}
            return dequantize_4bit(*quantize_4bit(values, compress_statistics=state.nested, **options)).float()

        own = dequantize_4bit(weight.data, state).float()
        candidates = (in_four_bits(stored.to(weight.device, dtype)) for dtype in dtypes)
        # Only a value that has moved to another of the 16 levels differs by more than rounding.
        return any(own.shape == other.shape and torch.allclose(own, other, rtol=0.02) for other in candidates)
    if weight.is_floating_point() != stored.is_floating_point():  # quantised in a way that we cannot repeat
        return True
    dtypes = dtypes if stored.is_floating_point() else {stored.dtype: None}
    return any(torch.equal(weight, stored.to(dtype).to(weight)) for dtype in dtypes)
