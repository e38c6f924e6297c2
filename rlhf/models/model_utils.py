"""Reading the make-up of any transformers model."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_layers import GradientCheckpointingLayer

Forward = Callable[..., Any]

# These act only far into a text, so trying a short one does not show them, and the cache's layers may not either.
SET_IN_LATE = ("sliding_window", "attention_chunk_size", "attn_temperature_tuning")
BEFORE_QUANTISING = "rlhf_fingerprint_before_quantising"


def is_multimodal(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def text_model(model: Any) -> nn.Module:
    """A multimodal model's language model, without its towers. Any other model is its own."""
    kind = type(model.config.get_text_config())
    return next((module for module in model.modules() if type(getattr(module, "config", None)) is kind), model)


def blocks(model: Any) -> list[nn.Module]:
    """The stack of transformer blocks that read text, bottom to top. Empty if the model is not built as one."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in text_model(model).modules() if isinstance(module, nn.ModuleList) and len(module)]
    stacks = [stack for stack in lists if len(stack) == depth]
    # Some configs count otherwise, such as an encoder's layers for a decoder.
    stacks = stacks or [stack for stack in lists if isinstance(stack[0], GradientCheckpointingLayer)]
    if not stacks:
        return []
    largest = max(stacks, key=_weight_count)
    inside = set(largest.modules())
    # XLM keeps its attention layers in one list and its MLPs in another, so neither holds whole blocks.
    has_rival = any(stack not in inside and 4 * _weight_count(stack) > _weight_count(largest) for stack in stacks)
    return [] if has_rival else list(largest)


def _weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def expert_tensors(model: Any) -> dict[str, Tensor]:
    """Each is [experts, ·, ·]: a mixture's matrices, where they are stacked in bare tensors and are no layers."""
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
    """Whether each block attends to all that came before, with torch's attention, and has no other memory of it."""
    config = model.config.get_text_config()
    if model.config._attn_implementation != "sdpa" or any(getattr(config, name, None) for name in SET_IN_LATE):
        return False
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


@contextmanager
def overridden(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Inside, each module runs this function in place of its `forward`."""
    own = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, before in own.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": before} if before else {})


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def active_adapters(model: Any) -> list[str]:
    if model is not unwrapped(model):
        return model.active_adapters
    # transformers' own method knows nothing of an adapter that peft's wrapper has put in.
    return next(layer.active_adapters for layer in model.modules() if hasattr(layer, "adapter_layer_names"))


def adapter_config(model: Any) -> Any:
    return model.peft_config[active_adapters(model)[0]]


def unwrapped(model: Any) -> Any:
    """The transformers model inside peft's wrapper, if there is one. An adapter's layers are part of it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def fingerprint(model: nn.Module) -> str:
    """Tells models apart by a sample of each weight. Stored runs depend on it.

    It ignores the device, the precision, and the weights' names and order. The last bit of a weight that we quantise
    depends on the device, so such a model is known by what it was before.
    """
    before = [
        vars(module)[BEFORE_QUANTISING].encode() for module in model.modules() if BEFORE_QUANTISING in vars(module)
    ]
    flat = (weight.data.flatten() for weight in model.parameters() if weight.is_floating_point() or not before)
    samples = sorted(values[:: len(values) // 1021 + 1].float().cpu().numpy().tobytes() for values in flat)
    return hashlib.sha256(b"".join(samples + before)).hexdigest()[:16]
