"""The settings of `rlhf evaluate` and `rlhf generate`, most of which they share with `rlhf train`."""

from typing import Annotated, Any

from pydantic import PositiveInt
from pydantic.fields import FieldInfo

from rlhf.config.base import PathAsText, Settings
from rlhf.config.env import TurnSettings
from rlhf.config.tree import Config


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
    "seed",
    "batch_size",
    "micro_batch_tokens",
    *TurnSettings.model_fields,
)
# These say how its completions are scored.
MEASURING = (
    "reward",
    "teacher",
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


def comparison_fields(command: str) -> dict[str, FieldInfo]:
    """Returns the settings that `evaluate` or `generate` takes, by dotted name."""
    fields = dict(ComparisonSettings.leaves())
    del fields["count" if command == "evaluate" else "output"]
    scoring = (*MEASURING, "reward_device") if command == "evaluate" else ()
    train_fields = dict(Config.leaves())
    return fields | {name: train_fields[name] for name in SAMPLING + scoring + LOCAL}
