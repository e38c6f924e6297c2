from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlhf.config.base import MayChange, PathAsText, Settings
from rlhf.config.hooks import HookEntries


class CheckpointSettings(Settings):
    every: MayChange[int] = Field(default=50, ge=0)
    """Save every N iterations, after the last, and at the best evaluation. 0: only when the run is stopped early."""
    keep: MayChange[int] = Field(default=2, gt=0)
    """How many of the newest checkpoints to keep, besides the one with the best evaluation."""


class StopSettings(Settings):
    reward: MayChange[float | None] = None
    """Stop when the held-out reward, with invalid episodes counted as the worst, is at least this."""
    kl: MayChange[float | None] = Field(default=None, gt=0)
    """Stop when an iteration's `kl/mean` is at least this."""
    tokens: MayChange[int | None] = Field(default=None, gt=0)
    """Stop when the training has sampled this many tokens."""
    seconds: MayChange[float | None] = Field(default=None, gt=0)
    """Stop when the run has taken this long, over all its resumes."""
    no_gain: MayChange[int | None] = Field(default=None, gt=0)
    """Stop after this many evaluations in a row that do not beat the best held-out reward."""
    min_gain: MayChange[float] = Field(default=0.0, ge=0)
    """By how much an evaluation must beat it, for `no_gain`."""


class FolderSettings(Settings):
    output: MayChange[Annotated[str | None, PathAsText]] = None
    """The run folder. By default, a fresh one under `runs/`."""
    resume: MayChange[Literal["auto", "never", "must"]] = "auto"
    """Whether to continue the run in `output`. A run is never overwritten."""
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    report_to: MayChange[HookEntries] = Field(default_factory=list)
    """Trackers that get the metrics too: `tensorboard`, `wandb`, `mlflow`, or one of Accelerate's `GeneralTracker`s."""
    progress: MayChange[bool] = True
    """Show progress and the closing table. Warnings are always shown."""


class RunSettings(FolderSettings):
    allow_reward_edit: MayChange[bool] = False
    """Resume although your code, a reward model or `on_invalid_reward` has changed. Old scores are not compared."""
    stop_when: StopSettings = Field(default_factory=StopSettings)


class CheckSettings(Settings):
    """The flags that only `rlhf check` has."""

    no_weights: bool = False
    """Load no weights, and estimate only memory. `--device cuda` then needs no GPU."""
    processes: int | None = Field(default=None, gt=0)
    """Estimate memory for this many processes. By default, those of this launch."""
    sharded: bool = False
    """Estimate memory for a sharded run."""
    device_gb: float | None = Field(default=None, gt=0)
    """Estimate memory for a device of this size. By default this one's, or 80 for a GPU that is not here."""


class StepSettings(Settings):
    micro_batch_tokens: MayChange[int | None] = Field(default=None, gt=0)
    """The most tokens in one pass: by default 4096, or 768 on a CPU. It bounds memory, and never changes results."""
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate decays towards 0 at the end of the run."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """The gradient is clipped to this norm. A critic's is clipped apart from the policy's."""


class LearnerSettings(StepSettings):
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the order of prompts, every sampled token, and a new adapter."""
    iterations: MayChange[int] = Field(default=100, gt=0)
    """Rounds of sampling and updating."""
    batch_size: int = Field(default=32, gt=0)
    """Episodes in an iteration, over all processes together."""
    group_size: int | None = Field(default=None, gt=0)
    """Episodes for each prompt, which give each other a baseline. By default 1 for PPO, 8 for GRPO and 4 for RLOO."""
    update_epochs: int = Field(default=1, gt=0)
    """Passes over an iteration's episodes."""
    minibatches: int = Field(default=1, gt=0)
    """Optimiser steps in each pass."""
    learning_rate: float | None = Field(default=None, gt=0)
    """Adam's peak rate. By default 3e-4 for LoRA, else (1e-4 for top blocks, 3e-5 for all) × min(768 / width, 1)."""
    warmup_iterations: int = Field(default=0, ge=0)
    """The policy's rate rises linearly over this many of its iterations."""

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        if self.batch_size % (self.group_size or 1):
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size})")
        if self.minibatches > self.batch_size:
            raise ValueError(f"minibatches ({self.minibatches}) must be at most batch_size ({self.batch_size})")
        return self
