"""The settings of the commands that do not train. `evaluate` and `generate` share most with `rlhf train`."""

import re
from typing import Annotated, Any, Literal

from pydantic import PositiveInt
from pydantic.fields import FieldInfo

from rlhf.config.base import PathAsText, Settings
from rlhf.config.data import EncodingSettings
from rlhf.config.env import TurnSettings
from rlhf.config.requirements import Requirements
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.training import HubSettings
from rlhf.config.tree import Config


class ExportSettings(HubSettings):
    output: Annotated[str, PathAsText]
    """A new folder for the model."""
    checkpoint: str | None = None
    """`last` (the default), `best`, or an iteration's number."""
    merge: bool = False
    """Merge the adapter into its base, in fp32."""
    model: Annotated[str | None, PathAsText] = None
    """The model that the run started from, if it has moved or was in memory."""
    tokenizer: Annotated[str | None, PathAsText] = None
    """The same, for its tokenizer."""
    trust_remote_code: bool = False
    """Run code that comes with that model. The run's own setting does not count, as it may be someone else's."""


class ComparisonSettings(Settings):
    model: Annotated[Any, PathAsText]
    """A hub name, a model or adapter folder, a run folder or one of its checkpoints, or a loaded model."""
    baseline: Annotated[Any, PathAsText] = "auto"
    """The model to compare with, in the same forms, or null. `auto` is a run's initial model or an adapter's base."""
    checkpoint: str | None = None
    """Which checkpoint of a run folder: `last`, `best` or an iteration. By default its `model/`, or else the last."""
    prompts: Any = None
    """The prompts, in any form that `eval_prompts` takes. By default, a run's held-out prompts."""
    output: Annotated[str | None, PathAsText] = None
    """A new folder for the results. By default, a fresh one under `evaluations/`."""
    count: PositiveInt = 8
    """How many of the prompts to show."""
    suite: Annotated[str | None, PathAsText] = None
    """A YAML file with any of these settings, and usually `sets`."""
    sets: dict[str, Any] | None = None
    """Held-out sets by name. Each has its `prompts`, and may have its own rewards and sampling settings."""
    require: Requirements = None
    """Exit with 3 unless it holds: `no_regression` (implied by `sets`), `gain`, `METRIC >= X`, or `none`."""


class LaunchSettings(RuntimeSettings):
    progress: bool = True


class RewardEvaluationSettings(LaunchSettings, EncodingSettings):
    """Of `rlhf evaluate` on a reward model. Those without a description are as for a language model."""

    preferences: Annotated[Any, PathAsText] = None
    """For a reward model: pairs or thumbs, as `rlhf train-reward` takes them. By default, its run's held-out rows."""
    answer_column: str | None = None
    """The column of `preferences` that holds the answer, if it has none of the usual names. By default, the run's."""
    label_column: str | None = None
    """The same, for the thumb."""
    layout: Literal["auto", "chat", "pair", "text", "completion"] = "auto"
    """How a reward model reads a prompt with its answer. `auto` is as in its training, or else as a `reward` does."""
    model: Annotated[Any, PathAsText]
    checkpoint: str | None = None
    output: Annotated[str | None, PathAsText] = None
    require: Requirements = None
    prompt_column: str | None = None
    micro_batch_tokens: PositiveInt | None = None
    reward_device: str = "auto"
    trust_remote_code: bool = False


# These settings say how a file of preferences is read.
ROW_READING = ("encoding", "prompt_column", "answer_column", "label_column")
# A run has these only for its evaluations, and so in that group. Here they stand beside `temperature`.
CUTS = {"top_p": "evaluation.top_p", "top_k": "evaluation.top_k"}
# These settings of a run say how its model is prompted and sampled.
SAMPLING = (
    "encoding",
    "system_prompt",
    "prompt_column",
    "prompt_format",
    "chat_template_kwargs",
    "max_prompt_tokens",
    "connectors",
    "load_in_4bit",
    "max_new_tokens",
    "stop",
    "temperature",
    "evaluation.greedy",
    *CUTS,
    "seed",
    "batch_size",
    "micro_batch_tokens",
    *TurnSettings.model_fields,
)
# These say how its completions are scored.
MEASURING = (
    "reward",
    "teacher",
    "reference_model",
    "on_invalid_reward",
    "evaluation.judges",
    "evaluation.evaluators",
    "evaluation.built_in",
    "evaluation.duration",
    "evaluation.unit",
    "evaluation.samples",
    "evaluation.by",
    "evaluation.pass_score",
)
# These are never taken from a run folder, since it may be someone else's.
LOCAL = (
    "tokenizer",
    "chat_template",
    "revision",
    "trust_remote_code",
    "device",
    "precision",
    "cpu_threads",
    "sampler_memory_gb",
    "progress",
)


# The models are loaded once, so a set of a suite cannot have its own value of these.
OF_THE_MODELS = ("load_in_4bit", "micro_batch_tokens", "teacher", "reference_model")
OF_A_SET = ("prompts", *(name for name in SAMPLING + MEASURING if name not in OF_THE_MODELS))


def set_setting(name: str) -> tuple[str, str] | None:
    """For `sets.NAME.SETTING`, the set and its setting."""
    match = re.fullmatch(r"sets\.([^.]+)\.(.+)", name)
    return match and (match[1], match[2])


def comparison_fields(command: str) -> dict[str, FieldInfo]:
    """Returns the settings that `evaluate` or `generate` takes, by dotted name."""
    fields = dict(ComparisonSettings.leaves())
    for name in ("count",) if command == "evaluate" else ("output", "suite", "sets", "require"):
        del fields[name]
    scoring = (*MEASURING, "reward_device") if command == "evaluate" else ()
    train_fields = dict(Config.leaves())
    return fields | {name: train_fields[CUTS.get(name, name)] for name in SAMPLING + scoring + LOCAL}


def reward_only_fields() -> dict[str, FieldInfo]:
    """Returns the settings that `evaluate` takes only for a reward model."""
    shared = comparison_fields("evaluate")
    return {name: field for name, field in RewardEvaluationSettings.leaves() if name not in shared}
