"""A reward's spec names a Python function or a reward model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlhf import specs
from rlhf.errors import UsageError
from rlhf.rewards.settings import RewardEntry


def names_a_function(spec: str) -> bool:
    """Otherwise it names a reward model."""
    if spec.startswith(("http://", "https://")):
        raise UsageError(f"The reward '{spec}' is a URL. Give a function that calls it, as file.py:function.")
    if spec.endswith(".py"):
        raise UsageError(f"The reward '{spec}' names a file but no function. Write it as {spec}:function.")
    return "#" not in spec and specs.is_spec(spec)


def model_names(entries: Sequence[RewardEntry]) -> list[str]:
    texts = [entry.spec for entry in entries if isinstance(entry.spec, str)]
    return [spec.partition("#")[0] for spec in texts if not names_a_function(spec)]


def load_function(spec: str) -> Callable[..., Any]:
    if not callable(function := specs.load(spec, "reward")):
        raise UsageError(f"The reward '{spec}' is of type {type(function).__name__}. Name a function.")
    return function


def stored_spec(spec: str | Callable[..., Any]) -> str:
    if not isinstance(spec, str) or names_a_function(spec):
        return specs.stored(spec)
    model, mark, label = spec.partition("#")
    folder = Path(model).expanduser()
    return f"{folder.resolve()}{mark}{label}" if folder.is_dir() else spec
