"""Specs ↔ Python functions."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UsageError, brief, suggestion
from rlhf.rewards.settings import RewardEntry


def names_a_function(spec: str) -> bool:
    """Otherwise it names a reward model."""
    if spec.startswith(("http://", "https://")):
        raise UsageError(f"The reward '{spec}' is a URL. Give a function that calls it, as file.py:function.")
    if spec.endswith(".py"):
        raise UsageError(f"The reward '{spec}' names a file but no function. Write it as {spec}:function.")
    _, colon, name = spec.rpartition(":")
    return bool(colon) and "#" not in spec and all(part.isidentifier() for part in name.split("."))


def model_names(entries: Sequence[RewardEntry]) -> list[str]:
    specs = [entry.spec for entry in entries if isinstance(entry.spec, str)]
    return [spec.partition("#")[0] for spec in specs if not names_a_function(spec)]


def load_function(spec: str) -> Callable[..., Any]:
    where, _, name = spec.rpartition(":")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise UsageError(f"The reward file '{where}' does not exist. Check the path; we are in {Path.cwd()}.")
    try:
        module = _run_file(Path(where).expanduser().resolve()) if where.endswith(".py") else _import(where)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import '{where}' for the reward '{spec}' ({brief(error)}). Mend it.") from error
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = suggestion(name, dir(module))
        raise UsageError(f"'{where}' has no function '{name}'.{hint} Check the name in the reward's spec.") from None
    if not callable(function):
        raise UsageError(f"The reward '{spec}' is of type {type(function).__name__}. Name a function.")
    return function


def _import(name: str) -> ModuleType:
    _make_importable(Path.cwd())  # as `python -m rlhf` does
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    """Afresh each time, so that a second run in a notebook sees an edit."""
    _make_importable(path.parent)  # the file may import its neighbours
    name = f"_reward_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def stored_spec(spec: str | Callable[..., Any]) -> str:
    """Text that finds this reward again from any working directory or, failing that, a description in <brackets>."""
    if isinstance(spec, str):
        where, separator, rest = spec.rpartition(":") if names_a_function(spec) else spec.partition("#")
        path = Path(where).expanduser()
        is_path = where.endswith(".py") if separator == ":" else path.is_dir()
        return f"{path.resolve()}{separator}{rest}" if is_path else spec
    module, name = sys.modules.get(getattr(spec, "__module__", None) or ""), function_name(spec)
    file = getattr(module, "__file__", None)
    # A script cannot be imported safely: it may be the one that calls `train`.
    if module and file and module.__name__ != "__main__" and getattr(module, name, None) is spec:
        in_package = bool(module.__package__)
        return f"{module.__name__ if in_package else Path(file).resolve()}:{name}"
    return f"<{name}>"


def function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")
