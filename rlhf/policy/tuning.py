"""Which weights are trained: all, an adapter, or the top blocks."""

import logging
import warnings
from typing import Any

import torch

from rlhf import anatomy
from rlhf.errors import UsageError, brief, suggestion
from rlhf.policy.loading import ModelSource
from rlhf.policy.settings import LoraSettings, ModelSettings

log = logging.getLogger(__name__)

TRAINED_IN_PLACE = "_rlhf_trained_in_place"


def choose_weights(model: Any, settings: ModelSettings, seed: int) -> None:
    """Add the adapter, set `requires_grad`, and switch dropout off."""
    if anatomy.has_adapter(model):
        _continue_adapter(model, settings)
    elif settings.lora.rank:
        _add_adapter(model, settings.lora, seed)
    elif settings.top_layers:
        stack = anatomy.blocks(model)
        if settings.top_layers > len(stack):
            raise UsageError(f"top_layers is {settings.top_layers}, but the model has {len(stack)} blocks. Lower it.")
        model.requires_grad_(False)
        for block in stack[-settings.top_layers :]:
            block.requires_grad_(True)
    else:
        model.requires_grad_(True)
    setattr(model, TRAINED_IN_PLACE, not anatomy.has_adapter(model))
    for module in model.modules():
        # On such a CPU, bitsandbytes would repack its weights into a form that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    model.eval()


def default_learning_rate(source: ModelSource, settings: ModelSettings, from_rewards: bool) -> float:
    if settings.lora.rank or source.has_adapter:
        return 3e-4
    # Adam moves every weight by about the rate, so a layer's output moves in proportion to its width.
    width = getattr(source.config.get_text_config(), "hidden_size", 768)
    if from_rewards:  # their gradient is mostly noise, which at a higher rate wrecks a narrow model
        return (1e-4 if settings.top_layers else 3e-5) * min(768 / width, 1)
    return (2e-4 if settings.top_layers else 3e-5) * 768 / width


def _add_adapter(model: Any, lora: LoraSettings, seed: int) -> None:
    from peft import LoraConfig

    names = [name for name, _ in model.named_modules()]
    for wanted in lora.modules_to_save or ():  # peft ignores a name that matches nothing
        if not any(name.endswith(wanted) for name in names):
            hint = suggestion(wanted, {name.rpartition(".")[2] for name in names})
            raise UsageError(f"lora.modules_to_save has '{wanted}', but the model has no such layer.{hint} Remove it.")
    if getattr(model, TRAINED_IN_PLACE, False):
        log.warning(
            f"This model has been trained since it was loaded from '{model.name_or_path}', which its new adapter will "
            "name as its base. To get an adapter that loads by itself, give the earlier run's model folder as model."
        )
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.target_modules,
        modules_to_save=lora.modules_to_save,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft corrects it, for each GPT-2 layer
        try:
            model.add_adapter(config)
        except ValueError as error:
            raise UsageError(f"Cannot add the adapter ({brief(error)}). Check lora.target_modules.") from error
    _draw_adapter(model, seed)


def _draw_adapter(model: Any, seed: int) -> None:
    """From peft's distributions. Its own draw is rounded to the dtype in which the base happens to be loaded."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.is_meta:  # only its shape is wanted
            continue
        if ".lora_A." in name:
            bound = weight.shape[1:].numel() ** -0.5
            weight.data = torch.empty(weight.shape).uniform_(-bound, bound, generator=generator).to(weight.device)
        elif ".lora_embedding_B." in name:
            weight.data = torch.randn(weight.shape, generator=generator).to(weight.device)


def _continue_adapter(model: Any, settings: ModelSettings) -> None:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    config = model.peft_config[active[0]]
    if len(active) > 1 or config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
        raise UsageError("Only one plain LoRA adapter can be trained. Merge the model's adapters into it first.")
    asked = settings.lora.model_dump(include={"rank", "alpha"}, exclude_defaults=True)
    if settings.top_layers or not asked.items() <= {"rank": config.r, "alpha": config.lora_alpha}.items():
        raise UsageError(
            f"The model has an adapter of rank {config.r} and alpha {config.lora_alpha}, and training continues it. "
            "Unset lora and top_layers, or merge the adapter into the model first."
        )
    model.set_adapter(active[0])  # an adapter loaded for inference is frozen
