"""The settings choose which weights are trained: all of them, an adapter, or the top blocks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rlhf.config.model import ModelSettings
from rlhf.errors import UsageError
from rlhf.models import lora, model_utils
from rlhf.models.loading import ModelSource
from rlhf.runtime import sharding


def check_tuning(source: ModelSource) -> None:
    """Before the weights load: refuse a setting that would do nothing on this model."""
    settings = source.settings
    if not (settings.lora.rank or settings.top_layers or settings.gradient_checkpointing):
        return
    model = skeleton_with_adapter(source) if isinstance(source.given, str) else model_utils.unwrapped(source.given)
    refuse_ineffective_settings(model, settings, source.is_new_run)


def refuse_ineffective_settings(model: Any, settings: ModelSettings, is_new_run: bool) -> None:
    """Refuse a setting that would do nothing. `model` has no adapter yet, unless it came with one."""
    depth = len(model_utils.blocks(model))
    for name in ("top_layers", "gradient_checkpointing"):
        if getattr(settings, name) and not depth:
            raise UsageError(f"{name} needs a stack of blocks, and a {type(model).__name__} has none. Unset it.")
    if (settings.top_layers or 0) > depth:
        raise UsageError(f"top_layers is {settings.top_layers}, but the model has {depth} blocks. Lower it.")
    if not is_new_run:
        return
    if config := model_utils.adapter_config(model):
        idle = ["top_layers"] if settings.top_layers else lora.differences(model, settings.lora)
        if idle:
            raise UsageError(
                f"The model has an adapter of rank {config.r} and alpha {config.lora_alpha}, and training continues it "
                f"as it is, so {idle[0]} would do nothing. Unset lora and top_layers, or merge the adapter first."
            )
    elif settings.lora.rank:
        lora.refuse_ineffective_entries(model, settings.lora)


def skeleton_with_adapter(source: ModelSource, dtype: torch.dtype = torch.float32) -> Any:
    """The model as it would be loaded, with any saved adapter, but with weights that take no memory."""
    model = source.skeleton(dtype)
    if source.adapter is not None:
        config = source.adapter.peft_config()
        config.init_lora_weights = True  # any other would compute with weights that are not there
        config.trainable_token_indices = None
        with torch.random.fork_rng(devices=[]):
            try:
                model.add_adapter(config)
            except ValueError as error:
                raise source.adapter.mismatch_error(str(error)) from error
    return model


def set_trainable_weights(model: Any, settings: ModelSettings, seed: int) -> None:
    """Add the adapter, set `requires_grad`, and switch dropout off."""
    if model_utils.has_adapter(model):
        model.set_adapter(model_utils.active_adapters(model)[0])  # an adapter loaded for inference is frozen
    elif settings.lora.rank:
        lora.add_adapter(model, settings.lora, seed)
    elif settings.top_layers:
        model.requires_grad_(False)
        for block in model_utils.blocks(model)[-settings.top_layers :]:
            block.requires_grad_(True)
    else:
        model.requires_grad_(True)
    for module in model.modules():
        # On such a CPU, bitsandbytes would repack its weights into a form that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    model.eval()


def default_learning_rate(source: ModelSource, settings: ModelSettings, from_rewards: bool) -> float:
    if settings.lora.rank or source.has_adapter:
        return 3e-4
    # Adam moves every weight by about the learning rate, so a layer's output moves in proportion to its width.
    width = getattr(source.config.get_text_config(), "hidden_size", 768)
    if from_rewards:  # a policy gradient is mostly noise, and larger steps wreck a narrow model
        return (1e-4 if settings.top_layers else 3e-5) * min(768 / width, 1)
    return (2e-4 if settings.top_layers else 3e-5) * 768 / width


def load_trained_weight(weight: nn.Parameter, name: str, stored: Mapping[str, sharding.Rows | None]) -> None:
    """Copy a checkpoint's values into the weight. A stored None leaves the weight as it was initialised."""
    rows = stored[name]
    if rows is not None:
        sharding.fill(weight, rows)
