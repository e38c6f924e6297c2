from typing import Annotated, Any

from pydantic import Field
from pydantic.fields import FieldInfo

from rlhf.config.base import PathAsText, Settings
from rlhf.config.env import TurnSettings
from rlhf.config.tree import Config


class ComparisonSettings(Settings):
    model: Annotated[Any, PathAsText]
    """A hub name, a model or adapter folder, a run folder or one of its checkpoints, or a loaded model."""
    baseline: Annotated[Any, PathAsText] = "auto"
    """The same. `auto` is a run's starting model, an adapter's base, or else none. null: none."""
    checkpoint: str | None = None
    """Of a run folder: `last`, `best` or an iteration. By default its `model/`, or else the last."""
    prompts: Any = None
    """In the forms that `eval_prompts` takes. By default, a run's held-out prompts."""
    output: Annotated[str | None, PathAsText] = None
    """A new folder for the results. By default, a fresh one under `evaluations/`."""
    count: int = Field(default=8, gt=0)
    """How many of the prompts to show."""


# Of a run's settings, these say how its model is prompted and sampled,
SAMPLING = (
    *("encoding", "system_prompt"),
    *("prompt_column", "prompt_format", "chat_template_kwargs", "max_prompt_tokens", "connectors", "load_in_4bit"),
    *("max_new_tokens", "stop", "temperature", "evaluation.greedy", "seed", "batch_size", "micro_batch_tokens"),
    *TurnSettings.model_fields,
)
# these how it is measured,
MEASURING = (
    *("reward", "on_invalid_reward", "evaluation.judges", "evaluation.evaluators", "evaluation.built_in"),
    *("evaluation.duration", "evaluation.unit", "evaluation.samples", "evaluation.by", "evaluation.pass_score"),
)
# and these are never taken from it, since it may be someone else's.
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
    own, of_runs = dict(ComparisonSettings.leaves()), dict(Config.leaves())
    del own["count" if command == "evaluate" else "output"]
    shared = (*SAMPLING, *((*MEASURING, "reward_device") if command == "evaluate" else ()), *LOCAL)
    return own | {name: of_runs[name] for name in shared}
