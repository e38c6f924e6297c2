import os
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rlhf.config.base import FINGERPRINTED, MayChange, PathAsText, Settings, path_as_text


def is_template_text(value: str) -> bool:
    return "{{" in value or "{%" in value


def _with_absolute_path(value: Any) -> Any:
    """So that config.yaml finds a template's file or folder again from any working directory."""
    value = path_as_text(value)
    return os.path.realpath(value) if isinstance(value, str) and value and os.path.exists(value) else value


class LoraSettings(Settings):
    rank: int | None = Field(default=None, gt=0)
    """Train a LoRA adapter of this rank, and freeze the model."""
    alpha: int = Field(default=32, gt=0)
    """The adapter's output is multiplied by alpha / rank."""
    target_modules: list[str] | str = "all-linear"
    """The layers to adapt, as in peft. `all-linear` includes a mixture's experts, and leaves out a vision tower."""
    modules_to_save: list[str] | None = None
    """Layers to train in full beside the adapter, as in peft."""

    @model_validator(mode="after")
    def _has_rank(self) -> Self:
        if self.rank is None and (changed := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"lora.{next(iter(changed))} has no effect without lora.rank. Set that too")
        return self


class CriticSettings(Settings):
    model: str = "shared"
    """`shared` (a head on the policy), `separate` (a copy of it), `reward` (the reward model), or a name or folder."""
    learning_rate: float | None = Field(default=None, gt=0)
    """Of the value head if the critic is shared (default 0.02), else of the critic's model (default: the policy's)."""
    warmup: int = Field(default=0, ge=0)
    """The first iterations train only the critic."""
    cliprange: float = Field(default=1.0, gt=0)
    """The value loss's clip range, in standard deviations of the returns."""
    vf_coef: float = Field(default=0.1, ge=0)
    """The weight of the value loss in the policy's weights, if the critic is shared. 0 trains its head alone."""


class ModelSettings(Settings):
    model: Annotated[Any, PathAsText, FINGERPRINTED]
    """A hub name, a model folder, an adapter folder, or a loaded model (which is trained in place)."""
    revision: Annotated[str | None, FINGERPRINTED] = Field(default=None, min_length=1)
    """The branch, tag or commit of a `model` on the hub. By default, `main`."""
    tokenizer: Annotated[Any, PathAsText] = None
    """A name, a folder or a loaded tokenizer. By default, the model's."""
    chat_template: Annotated[str | None, BeforeValidator(_with_absolute_path), FINGERPRINTED] = None
    """In place of the tokenizer's: a .jinja file, a template's text, or the name or folder of a model that has one."""
    trust_remote_code: MayChange[bool] = False
    """Run code that comes with a model or reward model."""
    lora: LoraSettings = Field(default_factory=LoraSettings)
    top_layers: int | None = Field(default=None, gt=0)
    """Train only the top N blocks. With neither this nor `lora.rank`, everything is trained."""
    load_in_4bit: bool = False
    """Keep the frozen model under an adapter in 4 bits (NF4). It needs bitsandbytes."""
    gradient_checkpointing: MayChange[bool] = False
    """Compute each block's activations again in the backward pass, instead of keeping them."""

    @model_validator(mode="after")
    def _trains_one_way(self) -> Self:
        if self.lora.rank and self.top_layers:
            raise ValueError("lora.rank and top_layers are both set. Set one of them to null")
        return self


class PolicySettings(ModelSettings):
    critic: CriticSettings = Field(default_factory=CriticSettings)
    temperature: float = Field(default=1.0, gt=0)
    """Tokens are drawn from softmax(logits / temperature), and from nothing else."""
    sampler_memory_gb: MayChange[float | None] = Field(default=None, gt=0)
    """The most that a process's sampler takes, mainly for its cache. By default, a fifth of the device's memory."""
