"""The settings of `rlhf sft`, `dpo`, `kto` and `train-reward`."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rlhf.config.base import MayChange, Settings, Source
from rlhf.config.data import EncodingSettings
from rlhf.config.env import FormatSettings, TemplateSettings
from rlhf.config.hooks import CallbackSettings
from rlhf.config.model import ModelSettings, ReferenceSettings
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.training import FolderSettings, StepSettings
from rlhf.config.tree import Config, Tree


class HeldOutSettings(Settings):
    every: MayChange[NonNegativeInt | None] = None
    """Evaluate every N iterations, and before the first and after the last. By default after each epoch. 0: never."""


class SampledHeldOutSettings(HeldOutSettings):
    shown_prompts: MayChange[NonNegativeInt] = 4
    """How many held-out prompts the model answers before and after training, for the report. 0: none."""
    max_new_tokens: MayChange[PositiveInt] = 64
    """The most tokens in each of those answers."""

    @model_validator(mode="after")
    def _samples_what_is_set(self) -> Self:
        changed = self.model_dump(exclude={"every"}, exclude_defaults=True)
        idle = [name for name, value in changed.items() if value]
        if idle and 0 in (self.every, self.shown_prompts):
            cause = "shown_prompts" if self.shown_prompts == 0 else "every"
            raise ValueError(f"evaluation.{idle[0]} would have no effect, since evaluation.{cause} is 0. Remove one")
        return self


class SupervisedConfig(
    RuntimeSettings, CallbackSettings, FolderSettings, StepSettings, EncodingSettings, ModelSettings, Tree
):
    """The settings that the supervised trainers share. For them, an iteration is one optimiser step."""

    data_setting: ClassVar[str]  # the name of the setting that holds the training data

    prompt_column: str | None = None
    """The column that holds the prompt, if it has none of the usual names. Or a template, as in `{title}: {text}`."""
    answer_column: str | None = None
    """The column that holds the answer, if it has none of the usual names."""
    max_length: PositiveInt | None = None
    """The most tokens of a prompt with its answer. By default, the model's context length."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the order of the rows, and the initialisation of any new weights."""
    epochs: MayChange[PositiveFloat] = 2
    """Passes over the data. It may be a fraction."""
    batch_size: PositiveInt = 32
    """The global batch size: rows in an optimiser step, over all processes."""
    learning_rate: PositiveFloat | None = None
    """Peak learning rate. By default 3e-4 for LoRA, else (2e-4 for top blocks, 3e-5 for all) × 768 / hidden size."""
    warmup_ratio: float = Field(default=0.1, ge=0, lt=1)
    """The learning rate warms up linearly over this share of the run."""
    evaluation: HeldOutSettings = HeldOutSettings()


class LanguageModelConfig(SupervisedConfig, FormatSettings):
    """Of the supervised trainers whose model writes text."""

    evaluation: SampledHeldOutSettings = SampledHeldOutSettings()


class PreferenceSettings(Settings):
    preferences: Source
    """Chosen and rejected pairs, or answers with a thumb up or down, in any form that `prompts` takes."""
    eval_preferences: Source = None
    """Held-out rows. By default those of about a tenth of the prompts, at most 256."""
    label_column: str | None = None
    """The column that holds the thumb, if it has none of the usual names."""


class SftConfig(LanguageModelConfig):
    command = "sft"
    data_setting = "data"

    data: Source
    """Prompts with their answers, or conversations, in any form that `prompts` takes."""
    eval_data: Source = None
    """Held-out rows. By default those of about a tenth of the prompts, at most 256."""


class ImplicitRewardConfig(ReferenceSettings, PreferenceSettings, LanguageModelConfig):
    """Of DPO and KTO, whose reward is β log(π / π_ref)."""

    data_setting = "preferences"

    beta: PositiveFloat = 0.1
    """The strength of the pull towards the reference. It plays the part of `kl.coef` in `rlhf train`."""
    epochs: MayChange[PositiveFloat] = 1
    """Passes over the data. It may be a fraction."""
    learning_rate: PositiveFloat | None = None
    """Peak learning rate. By default a fifth of `rlhf train`'s."""


class DpoConfig(ImplicitRewardConfig):
    command = "dpo"

    loss_type: Literal["sigmoid", "sigmoid_norm", "robust", "ipo"] = "sigmoid"
    """The loss of a pair. `sigmoid_norm` and `ipo` divide each answer's log-ratio by its length."""
    label_smoothing: float = Field(default=0, ge=0, lt=0.5)
    """The share of the labels that are taken to be wrong."""
    sft_weight: NonNegativeFloat = 0.0
    """Adds so many times the chosen answers' mean negative log-likelihood, which keeps them likely."""


class KtoConfig(ImplicitRewardConfig):
    command = "kto"

    desirable_weight: PositiveFloat | None = None
    """The weight of a thumb up. By default, all thumbs up together weigh as much as all thumbs down."""
    undesirable_weight: PositiveFloat | None = None
    """The weight of a thumb down, with the same default."""


class RewardConfig(PreferenceSettings, SupervisedConfig, TemplateSettings):
    command = "train-reward"
    data_setting = "preferences"

    model: Source
    """The hub name or folder of an encoder, a decoder or a reward model."""
    keep_head: bool | None = None
    """Keep the model's existing score head. By default only a decoder's, or one that this command trained."""
    new_layers: NonNegativeInt | None = None
    """Reinitialise the top N blocks. By default a third of an encoder's, if all are trained and the head is new."""
    learning_rate: PositiveFloat | None = None
    """Peak learning rate. By default as in `rlhf sft`, but 5e-5 × 768 / hidden size for a whole encoder."""
    layout: Literal["auto", "chat", "pair", "text", "completion"] = "auto"
    """How prompt and answer are joined. `auto` is `chat` with a template, else `pair`, or `text` for a decoder."""
    separator: str | None = None
    """Joins prompt and answer in the `text` layout. By default a blank line, unless most answers continue a prompt."""
    length_bias: Literal["keep", "remove"] = "keep"
    """`remove` trains a model that does not pay for length, even if the longer answer usually wins."""

    @model_validator(mode="after")
    def _trains_what_is_new(self) -> Self:
        if self.new_layers and (self.lora.rank or self.new_layers > (self.top_layers or self.new_layers)):
            raise ValueError("new_layers would leave random blocks untrained. Unset lora.rank, or raise top_layers")
        return self


TRAINERS: dict[str, type[Tree]] = {
    tree.command: tree for tree in (Config, SftConfig, DpoConfig, KtoConfig, RewardConfig)
}
