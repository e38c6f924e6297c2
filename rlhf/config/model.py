"""The settings of the policy and the critic: what is loaded, and which weights are trained."""

import os
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rlhf.config.base import FINGERPRINTED, MayChange, PathAsText, Settings, Source, path_as_text

MODELS = ("model", "reference_model", "teacher")  # the settings that take a language model, also a loaded one


def is_template_text(value: str) -> bool:
    return "{{" in value or "{%" in value


def _with_absolute_path(value: Any) -> Any:
    """Resolves a template's file or folder, so that config.yaml finds it from any working directory."""
    value = path_as_text(value)
    return os.path.realpath(value) if isinstance(value, str) and value and os.path.exists(value) else value


class LoraSettings(Settings):
    rank: PositiveInt | None = None
    """Train a LoRA adapter of this rank, and freeze the model."""
    alpha: PositiveInt = 32
    """The adapter's output is multiplied by alpha / rank."""
    target_modules: list[str] | str = "all-linear"
    """The layers to adapt, as in peft. `all-linear` includes MoE experts, and leaves out a vision tower."""
    modules_to_save: list[str] | None = None
    """Layers to train in full beside the adapter, as in peft."""

    @model_validator(mode="after")
    def _has_rank(self) -> Self:
        if self.rank is None and (changed := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"lora.{next(iter(changed))} has no effect without lora.rank. Set that too")
        return self


class CriticSettings(Settings):
    model: str = "shared"
    """`shared` (a value head), `separate` (a copy of the policy), `reward` (the reward model), or a name or folder."""
    learning_rate: PositiveFloat | None = None
    """The learning rate of a shared critic's value head (default 0.02), or of a separate critic (the policy's)."""
    warmup: NonNegativeInt = 0
    """Train only the critic for the first N iterations."""
    cliprange: PositiveFloat = 1.0
    """The value loss's clip range, in standard deviations of the returns."""
    vf_coef: NonNegativeFloat = 0.1
    """The value loss's coefficient for the weights shared with the policy. 0 trains only the value head."""


class ModelSettings(Settings):
    model: Source
    """A hub name, a model folder, an adapter folder, or a loaded model (which is trained in place)."""
    revision: Annotated[str | None, FINGERPRINTED] = Field(default=None, min_length=1)
    """The branch, tag or commit of a `model` on the hub. By default, `main`."""
    tokenizer: Annotated[Any, PathAsText] = None
    """A hub name, a folder or a loaded tokenizer. By default, the model's."""
    chat_template: Annotated[str | None, BeforeValidator(_with_absolute_path), FINGERPRINTED] = None
    """Replaces the tokenizer's template: a .jinja file, a template's text, or a model's hub name or folder."""
    trust_remote_code: MayChange[bool] = False
    """Run code that comes with a model or reward model."""
    lora: LoraSettings = LoraSettings()
    top_layers: PositiveInt | None = None
    """Train only the top N blocks. With neither this nor `lora.rank`, everything is trained."""
    load_in_4bit: bool = False
    """Quantise the frozen base model to 4 bits (NF4), as in QLoRA. It needs bitsandbytes."""
    gradient_checkpointing: MayChange[bool] = False
    """Activation checkpointing: recompute each block's activations in the backward pass, to save memory."""

    @model_validator(mode="after")
    def _trains_one_way(self) -> Self:
        if self.lora.rank and self.top_layers:
            raise ValueError("lora.rank and top_layers are both set. Set one of them to null")
        return self


class ReferenceSettings(Settings):
    reference_model: Source = None
    """The model that the KL is measured from, in any form that `model` takes. By default, the model at step 0."""


class PolicySettings(ReferenceSettings, ModelSettings):
    critic: CriticSettings = CriticSettings()
    temperature: PositiveFloat = 1.0
    """The sampling temperature. Tokens are drawn from softmax(logits / temperature), with no top-k or top-p."""
    sampler_memory_gb: MayChange[PositiveFloat | None] = None
    """Each process's limit for the KV cache. By default half of a GPU's spare memory, or a fifth of a CPU's."""
