"""The settings of the training loop: batches, the optimiser, checkpoints, early stopping and the run folder."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rlhf.config.base import MayChange, PathAsText, Settings, as_list
from rlhf.config.hooks import HookEntries


class CheckpointSettings(Settings):
    every: MayChange[NonNegativeInt] = 50
    """Save every N iterations, after the last, and at the best evaluation. 0: only when the run is stopped early."""
    keep: MayChange[PositiveInt] = 2
    """How many of the newest checkpoints to keep, besides the one with the best evaluation."""


class StopSettings(Settings):
    reward: MayChange[float | None] = None
    """Stop when the held-out reward, with invalid episodes counted as the worst, is at least this."""
    kl: MayChange[PositiveFloat | None] = None
    """Stop when an iteration's `kl/mean` is at least this."""
    tokens: MayChange[PositiveInt | None] = None
    """Stop when the training has sampled this many tokens."""
    seconds: MayChange[PositiveFloat | None] = None
    """Stop when the run has taken this long, over all its resumes."""
    no_gain: MayChange[PositiveInt | None] = None
    """Stop after this many evaluations in a row that do not beat the best held-out reward."""
    min_gain: MayChange[NonNegativeFloat] = 0.0
    """The margin by which an evaluation must beat the best reward, for `no_gain`."""


def _without_none(value: Any) -> Any:
    """TRL's users write `report_to: none`."""
    return [item for item in as_list(value) if not (isinstance(item, str) and item.lower() == "none")]


def _switch_or_name(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value or False


class HubSettings(Settings):
    push_to_hub: MayChange[Annotated[bool | str, BeforeValidator(_switch_or_name)]] = False
    """Upload the model to this repository on the Hugging Face hub. With true, it is named after `output`."""
    hub_private_repo: MayChange[bool] = True
    """Make that repository private, and refuse one that is public."""


class FolderSettings(HubSettings):
    output: MayChange[Annotated[str | None, PathAsText]] = None
    """The run folder. By default, a fresh one under `runs/`."""
    resume: MayChange[Literal["auto", "never", "must"]] = "auto"
    """Whether to continue the run in `output`. A run is never overwritten."""
    branch_from: Annotated[str | None, PathAsText] = None
    """A checkpoint, or a run for its newest. Start a new run from all its state, with its settings as defaults."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    report_to: MayChange[Annotated[HookEntries, BeforeValidator(_without_none)]] = Field(default_factory=list)
    """Trackers to log metrics to: `tensorboard`, `wandb`, `mlflow`, or one of Accelerate's `GeneralTracker`s."""
    progress: MayChange[bool] = True
    """Show the progress bar and the final table. Warnings are always shown."""


class RunSettings(FolderSettings):
    allow_reward_edit: MayChange[bool] = False
    """Resume although your code, a reward model or `on_invalid_reward` has changed. Old scores are not compared."""
    stop_when: StopSettings = StopSettings()


class CheckSettings(Settings):
    """The flags that only `rlhf check` has."""

    no_weights: bool = False
    """Load no weights, and estimate only memory. `--device cuda` then needs no GPU."""
    processes: PositiveInt | None = None
    """Estimate memory for this many processes. By default, those of this launch."""
    sharded: bool = False
    """Estimate memory for a sharded run."""
    device_gb: PositiveFloat | None = None
    """Estimate memory for a device of this size. By default this one's, or 80 for a GPU that is not here."""


class StepSettings(Settings):
    micro_batch_tokens: MayChange[PositiveInt | None] = None
    """The most tokens in a micro-batch, which changes no result. By default 768 on a CPU, and what fits on a GPU."""
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate decays towards 0 at the end of the run."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm. The critic's and the policy's are clipped separately."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay of the trained matrices. Biases, norms and the value head have none."""


class LearnerSettings(StepSettings):
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the order of the prompts, the sampling, and the initialisation of a new adapter."""
    iterations: MayChange[PositiveInt] = 100
    """The length of the run. Each iteration samples a batch and updates the policy on it."""
    batch_size: PositiveInt = 32
    """The global batch size: episodes in an iteration, over all processes."""
    group_size: PositiveInt | None = None
    """Episodes for each prompt, which are each other's baseline. By default 1 for PPO, 8 for GRPO and 4 for RLOO."""
    update_epochs: PositiveInt = 1
    """Passes over an iteration's episodes."""
    minibatches: PositiveInt = 1
    """Optimiser steps in each of those passes."""
    learning_rate: PositiveFloat | None = None
    """Peak learning rate. Default: 3e-4 for LoRA, else (1e-4 for top blocks, 3e-5 for all) × min(768 / width, 1)."""
    warmup_iterations: NonNegativeInt = 0
    """The policy's learning rate warms up linearly over the first N iterations that train it."""

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        if self.batch_size % (self.group_size or 1):
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size})")
        if self.minibatches > self.batch_size:
            raise ValueError(f"minibatches ({self.minibatches}) must be at most batch_size ({self.batch_size})")
        return self
