"""Fine-tune language models from rewards. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlhf.cli import run_recipe
    from rlhf.config import Config
    from rlhf.env.text import TextEnv
    from rlhf.errors import TrainingError, UsageError
    from rlhf.training.trainer import Result, Trainer, train

__all__ = ["Config", "Result", "TextEnv", "Trainer", "TrainingError", "UsageError", "run_recipe", "train"]

# Imported on first use, because torch takes seconds to load and `rlhf --help` should not.
_HOMES = {
    "Config": "rlhf.config",
    "Result": "rlhf.training.trainer",
    "TextEnv": "rlhf.env.text",
    "Trainer": "rlhf.training.trainer",
    "TrainingError": "rlhf.errors",
    "UsageError": "rlhf.errors",
    "run_recipe": "rlhf.cli",
    "train": "rlhf.training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
