"""Fine-tune language models from rewards. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlhf.algorithms.algorithm import Algorithm
    from rlhf.algorithms.ppo_grpo_rloo import GRPO, PPO, RLOO
    from rlhf.cli import run_recipe
    from rlhf.commands.evaluate import evaluate
    from rlhf.config.tree import Config
    from rlhf.env.connectors import ClipReward, LengthPenalty, MeanStdFilter, PromptTemplate, StripReasoning, Truncate
    from rlhf.env.text import TextEnv
    from rlhf.errors import TrainingError, UsageError
    from rlhf.hooks.interfaces import Callback, Connector, Reducer
    from rlhf.hooks.reducers import ClearingEMA
    from rlhf.rl.trainer import Trainer, train
    from rlhf.session.result import Result
    from rlhf.supervised.trainer import sft, train_reward

__all__ = [
    "GRPO",
    "PPO",
    "RLOO",
    "Algorithm",
    "Callback",
    "ClearingEMA",
    "ClipReward",
    "Config",
    "Connector",
    "LengthPenalty",
    "MeanStdFilter",
    "PromptTemplate",
    "Reducer",
    "Result",
    "StripReasoning",
    "TextEnv",
    "Trainer",
    "TrainingError",
    "Truncate",
    "UsageError",
    "evaluate",
    "run_recipe",
    "sft",
    "train",
    "train_reward",
]

# Imported on first use, because torch takes seconds to load and `rlhf --help` should not.
_HOMES = {
    "Algorithm": "rlhf.algorithms.algorithm",
    "GRPO": "rlhf.algorithms.ppo_grpo_rloo",
    "PPO": "rlhf.algorithms.ppo_grpo_rloo",
    "RLOO": "rlhf.algorithms.ppo_grpo_rloo",
    "Callback": "rlhf.hooks.interfaces",
    "ClearingEMA": "rlhf.hooks.reducers",
    "ClipReward": "rlhf.env.connectors",
    "Config": "rlhf.config.tree",
    "Connector": "rlhf.hooks.interfaces",
    "LengthPenalty": "rlhf.env.connectors",
    "MeanStdFilter": "rlhf.env.connectors",
    "PromptTemplate": "rlhf.env.connectors",
    "Reducer": "rlhf.hooks.interfaces",
    "Result": "rlhf.session.result",
    "StripReasoning": "rlhf.env.connectors",
    "TextEnv": "rlhf.env.text",
    "Trainer": "rlhf.rl.trainer",
    "TrainingError": "rlhf.errors",
    "Truncate": "rlhf.env.connectors",
    "UsageError": "rlhf.errors",
    "evaluate": "rlhf.commands.evaluate",
    "run_recipe": "rlhf.cli",
    "sft": "rlhf.supervised.trainer",
    "train": "rlhf.rl.trainer",
    "train_reward": "rlhf.supervised.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
