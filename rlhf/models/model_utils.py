"""These functions inspect the structure of any transformers model."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_layers import GradientCheckpointingLayer

# These settings act only far into a text, so a short parity check misses them, and the KV cache's layers may too.
LONG_CONTEXT_SETTINGS = ("sliding_window", "attention_chunk_size", "attn_temperature_tuning")
BEFORE_QUANTISING = "rlhf_fingerprint_before_quantising"  # an attribute of a model that we have quantised


def is_multimodal(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def text_model(model: Any) -> nn.Module:
    """A multimodal model's language model, without its vision or audio towers. For any other, the model itself."""
    config_class = type(model.config.get_text_config())
    return next((module for module in model.modules() if type(getattr(module, "config", None)) is config_class), model)


def blocks(model: Any) -> list[nn.Module]:
    """The stack of transformer blocks that read text, bottom to top. Empty if the model is not built as one."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in text_model(model).modules() if isinstance(module, nn.ModuleList) and len(module)]
    stacks = [stack for stack in lists if len(stack) == depth]
    # Some configs count otherwise, such as an encoder's layers for a decoder.
    stacks = stacks or [stack for stack in lists if isinstance(stack[0], GradientCheckpointingLayer)]
    if not stacks:
        return []
    sizes = {stack: sum(weight.numel() for weight in stack.parameters()) for stack in stacks}
    largest = max(stacks, key=sizes.__getitem__)
    inside = set(largest.modules())
    # XLM keeps its attention layers in one list and its MLPs in another, so neither holds whole blocks.
    has_rival = any(stack not in inside and 4 * sizes[stack] > sizes[largest] for stack in stacks)
    return [] if has_rival else list(largest)


def expert_tensors(model: Any) -> dict[str, Tensor]:
    """A mixture of experts' matrices [experts, ·, ·] by name, where they are stacked in bare tensors."""
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        if "experts" in f"{path} {type(module).__name__}".lower()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    }


def weights_in_blocks(model: Any) -> set[Tensor]:
    return {weight for block in blocks(model) for weight in block.parameters()}


def has_plain_attention(model: Any) -> bool:
    """Whether each block has full causal attention through torch's SDPA, and no recurrent state."""
    if model.config._attn_implementation != "sdpa" or long_context_settings(model):
        return False
    return all(type(layer) is DynamicLayer for layer in cache_layers(model))


def long_context_settings(model: Any) -> list[str]:
    return [name for name in LONG_CONTEXT_SETTINGS if getattr(model.config.get_text_config(), name, None)]


def cache_layers(model: Any) -> list[Any]:
    """The empty layers of transformers' own cache, whose types say what each block keeps."""
    return DynamicCache(config=model.config).layers


def embedding_layers(model: Any) -> tuple[Any, Any]:
    """The input embedding and the output layer."""
    return model.get_input_embeddings(), model.get_output_embeddings()


def embedding_prefixes(model: Any) -> tuple[str, ...]:
    """How the names of the weights in `embedding_layers` begin. Each prefix ends with a dot."""
    layers = embedding_layers(model)
    return tuple(f"{name}." for name, module in model.named_modules() if module in layers)


def trained_weights(module: nn.Module | None) -> list[nn.Parameter]:
    return [] if module is None else [weight for weight in module.parameters() if weight.requires_grad]


def is_unhooked(module: nn.Module) -> bool:
    """A faster form of a module reads its weights and never calls it, so it would skip what a user has added."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def unpadded_inputs(tokens: Tensor) -> dict[str, Tensor]:
    """A model's arguments for tokens [B, T], none of which is masked."""
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def active_adapters(model: Any) -> list[str]:
    if model is not unwrapped(model):
        return model.active_adapters
    # transformers' own method knows nothing of an adapter that peft's wrapper has put in.
    return next(layer.active_adapters for layer in model.modules() if hasattr(layer, "adapter_layer_names"))


def adapter_config(model: Any) -> Any:
    """peft's config of the active adapter, or None if the model has none."""
    return model.peft_config[active_adapters(model)[0]] if has_adapter(model) else None


def unwrapped(model: Any) -> Any:
    """The transformers model inside peft's wrapper, if there is one. An adapter's layers are part of it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def fingerprint(model: nn.Module) -> str:
    """Tells models apart by a sample of each weight. Stored runs depend on it.

    It ignores the device, the precision, and the weights' names and order. The last bit of a weight that we quantise
    depends on the device, so such a model is known by what it was before.
    """
    before_quantising = "".join(vars(module).get(BEFORE_QUANTISING, "") for module in model.modules())
    flat = (
        weight.data.flatten() for weight in model.parameters() if weight.is_floating_point() or not before_quantising
    )
    samples = sorted(values[:: len(values) // 1021 + 1].float().cpu().numpy().tobytes() for values in flat)
    return hashlib.sha256(b"".join(samples) + before_quantising.encode()).hexdigest()[:16]
