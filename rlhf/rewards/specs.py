"""A reward's spec names a Python function, a reward model or a URL."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf.config.rewards import RewardEntry
from rlhf.errors import UsageError, brief
from rlhf.rewards.conventions import makes_a_reward
from rlhf.utils import specs
from rlhf.utils.specs import is_url


def names_a_function(spec: str) -> bool:
    """False for a spec that names a reward model. The spec must not be a URL."""
    if spec.endswith(".py"):
        raise UsageError(f"The reward '{spec}' names a file but no function. Write it as {spec}:function.")
    return "#" not in spec and specs.is_spec(spec)


def model_names(entries: Sequence[RewardEntry]) -> list[str]:
    texts = [entry.spec for entry in entries if isinstance(entry.spec, str) and not is_url(entry.spec)]
    return [spec.partition("#")[0] for spec in texts if not names_a_function(spec)]


def load_function(spec: str) -> Callable[..., Any]:
    if not callable(function := specs.load(spec, "reward")):
        raise UsageError(f"The reward '{spec}' is of type {type(function).__name__}. Name a function.")
    return function


def build_reward(spec: str | Callable[..., Any], keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """The callable that scores: the function itself, or what it returns if it is a class or a factory."""
    function = load_function(spec) if isinstance(spec, str) else spec
    if not makes_a_reward(function, keywords):
        return function
    name = specs.name_of(function)
    try:
        reward = function(**keywords)
    except Exception as error:
        raise UsageError(f"Cannot make the reward '{name}' ({brief(error)}). Check its kwargs.") from error
    if not callable(reward):
        raise UsageError(f"The reward '{name}' takes nothing to score. Give it the argument 'completions'.")
    return reward


def stored_spec(spec: str | Callable[..., Any]) -> str:
    """The spec as a run folder stores it, which works from any working directory."""
    if is_url(spec):
        return str(spec)
    if not isinstance(spec, str) or names_a_function(spec):
        return specs.stored(spec)
    model, separator, label = spec.partition("#")
    folder = Path(model).expanduser()
    return f"{folder.resolve()}{separator}{label}" if folder.is_dir() else spec
