from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rlhf.config.base import FINGERPRINTED, DataSource, MayChange, PathAsText, Settings
from rlhf.config.data import EncodingSettings
from rlhf.config.env import FormatSettings, TemplateSettings
from rlhf.config.hooks import CallbackSettings
from rlhf.config.model import ModelSettings
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.training import FolderSettings, StepSettings
from rlhf.config.tree import Tree


class HeldOutSettings(Settings):
    every: MayChange[int | None] = Field(default=None, ge=0)
    """Evaluate every N iterations, and before the first and after the last. By default after each epoch. 0: never."""


class SupervisedConfig(
    RuntimeSettings, CallbackSettings, FolderSettings, StepSettings, EncodingSettings, ModelSettings, Tree
):
    """An iteration is one optimiser step."""

    data_setting: ClassVar[str]

    prompt_column: str | None = None
    """The column that holds the prompt, if it has none of the usual names. Or a template, as in `{title}: {text}`."""
    answer_column: str | None = None
    """The column that holds the answer, if it has none of the usual names."""
    max_length: int | None = Field(default=None, gt=0)
    """The most tokens of a prompt with its answer. By default, the model's context."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the order of the rows, and any new weights."""
    epochs: MayChange[float] = Field(default=2, gt=0)
    """Passes over the data. A fraction will do."""
    batch_size: int = Field(default=32, gt=0)
    """Rows in an optimiser step, over all processes together."""
    learning_rate: float | None = Field(default=None, gt=0)
    """Adam's peak rate. By default 3e-4 for an adapter, else (2e-4 for top blocks, 3e-5 for all) × 768 / width."""
    warmup_ratio: float = Field(default=0.1, ge=0, lt=1)
    """The rate rises linearly over this share of the run."""
    evaluation: HeldOutSettings = Field(default_factory=HeldOutSettings)


class SftConfig(SupervisedConfig, FormatSettings):
    command, data_setting = "sft", "data"

    data: DataSource
    """Prompts with their answers, or conversations, from any source that `prompts` takes."""
    eval_data: DataSource = None
    """Held-out rows. By default those of about a tenth of the prompts, at most 256."""


class RewardConfig(SupervisedConfig, TemplateSettings):
    command, data_setting = "train-reward", "preferences"

    model: Annotated[Any, PathAsText, FINGERPRINTED]
    """The hub name or folder of an encoder, a decoder or a reward model."""
    preferences: DataSource
    """Pairs, or answers with a thumb up or down, from any source that `prompts` takes."""
    eval_preferences: DataSource = None
    """Held-out rows. By default those of about a tenth of the prompts, at most 256."""
    label_column: str | None = None
    """The column that holds the thumb, if it has none of the usual names."""
    keep_head: bool | None = None
    """Go on from the model's own score. By default only from a decoder's, or one that this command trained."""
    new_layers: int | None = Field(default=None, ge=0)
    """Start the top N blocks afresh. By default a third of an encoder's, if all are trained and the head is new."""
    learning_rate: float | None = Field(default=None, gt=0)
    """Adam's peak rate. By default as in `rlhf sft`, but 5e-5 × 768 / width for all of an encoder."""
    layout: Literal["auto", "chat", "pair", "text", "completion"] = "auto"
    """How the model reads the two texts. `auto` is `chat` with a template, else `pair` or a decoder's `text`."""
    separator: str | None = None
    """Between the two, in the layout `text`. By default a blank line, unless most answers continue their prompt."""

    @model_validator(mode="after")
    def _trains_what_is_new(self) -> Self:
        if self.new_layers and (self.lora.rank or self.new_layers > (self.top_layers or self.new_layers)):
            raise ValueError("new_layers would leave random blocks untrained. Unset lora.rank, or raise top_layers")
        return self
