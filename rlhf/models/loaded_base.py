"""A saved adapter names its base checkpoint, so a model in memory is compared with that before it is trained."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.errors import UsageError
from rlhf.models import model_utils, pretrained
from rlhf.models.saved_adapter import CHANGE_THE_BASE

PEFT_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")

# Keys of a config that say how the model is stored, run or trained, or whose effect is seen in the weights.
IRRELEVANT_KEYS = re.compile(
    r"_.*|transformers_version|architectures|auto_map|(torch_)?dtype|quantization_config|use_cache|return_dict"
    r"|output_(attentions|hidden_states|router_logits)|gradient_checkpointing|pretraining_tp|chunk_size_feed_forward"
    r"|.*_token_id|id2label|label2id|problem_type|initializer_range|.*(dropout|drop|jitter).*|.*_loss_coef"
    r"|vocab_size|tie_word_embeddings"
)


def base_changes(model: Any, name: str, revision: str | None, trust_remote_code: bool) -> tuple[bool, list[str]]:
    """Whether the embeddings differ, which an adapter can carry, and the names of all else that differs."""
    adapter = model_utils.adapter_config(model)
    model = model_utils.unwrapped(model)
    if getattr(adapter, "layer_replication", None):  # its blocks have other numbers than the checkpoint's
        return False, []
    try:
        checkpoint = pretrained.load_weights(
            type(model), name, "base", trust_remote_code, revision=revision, allow_unused=True, dtype="auto"
        )
    except UsageError:  # there is nothing to compare with, and whoever loads the adapter must bring the base
        return False, []
    embeddings = model_utils.embedding_prefixes(checkpoint)
    weights = list(_changed_weights(model, checkpoint, adapter))
    others = [key for key in weights if not key.startswith(embeddings)]
    return others != weights, [*others, *_changed_settings(model.config.to_dict(), checkpoint.config.to_dict())]


def rescaled_layer(model: Any) -> str | None:
    """The first LoRA layer whose scale is not the one that its saved config would give it, as after `set_scale`."""
    adapter = model_utils.adapter_config(model)
    if getattr(adapter, "peft_type", None) != "LORA":
        return None
    for key, layer in model.named_modules():
        for name in layer.active_adapters if hasattr(layer, "lora_alpha") else ():
            if rank := layer.r.get(name):
                scale = layer.lora_alpha[name] / (math.sqrt(rank) if adapter.use_rslora else rank)
                if not math.isclose(layer.scaling[name], scale):
                    return key
    return None


def _changed_settings(current: dict[str, Any], stored: dict[str, Any]) -> Iterator[str]:
    """The keys in which two configs differ. A multimodal config nests another for each of its parts."""
    has_plain_rope = (stored.get("rope_parameters") or {}).get("rope_type") == "default"
    for key, value in stored.items():
        if IRRELEVANT_KEYS.fullmatch(key) or (key == "max_position_embeddings" and has_plain_rope):
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(current.get(key), dict):
            yield from _changed_settings(current[key], value)
        elif current.get(key) != value:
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
    """Whether the weight equals the stored one, in any precision that it may have been loaded in."""
    dtypes = [stored.dtype]
    if stored.is_floating_point():
        dtypes += [torch.bfloat16, torch.float16]
    if (state := getattr(weight, "quant_state", None)) and stored.is_floating_point():
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        actual = dequantize_4bit(weight.data, state).float()
        quantise = partial(
            quantize_4bit, blocksize=state.blocksize, quant_type=state.quant_type, compress_statistics=state.nested
        )
        candidates = (dequantize_4bit(*quantise(stored.to(weight.device, dtype))).float() for dtype in dtypes)
        # Only a value that has moved to another of the 16 levels differs by more than rounding.
        return any(actual.shape == other.shape and torch.allclose(actual, other, rtol=0.02) for other in candidates)
    if weight.is_floating_point() != stored.is_floating_point():  # quantised in a way that we cannot repeat
        return True
    return any(torch.equal(weight, stored.to(dtype).to(weight)) for dtype in dtypes)
