"""Specs, `file.py:name` and `package.module:name`, ↔ the user's Python objects."""

import importlib
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UsageError, brief, suggestion
from rlhf.utils.isolation import INTERRUPTIONS, modes_kept
from rlhf.utils.script_imports import make_importable, run_file


def is_spec(text: str) -> bool:
    _, colon, name = text.rpartition(":")
    return bool(colon) and all(part.isidentifier() for part in name.split("."))


def load(spec: str, role: str) -> Any:
    """`role` says in an error what was wanted, such as 'reward'."""
    where, _, name = spec.rpartition(":")
    if not is_spec(spec):
        is_ours = spec in importlib.import_module("rlhf").__all__
        form = f"rlhf:{spec}" if is_ours else "file.py:name or package.module:name"
        raise UsageError(f"The {role} '{spec}' is no spec. Write it as {form}.")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise UsageError(f"The {role} file '{where}' does not exist. Check the path; we are in {Path.cwd()}.")
    try:
        with modes_kept():
            module = run_file(Path(where).expanduser().resolve()) if where.endswith(".py") else _import(where)
    except INTERRUPTIONS:
        raise
    except BaseException as error:
        raise UsageError(f"Cannot import '{where}' for the {role} '{spec}' ({brief(error)}). Mend it.") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = suggestion(name, dir(module))
        raise UsageError(f"'{where}' has no function or class '{name}'.{hint} Check the {role}'s spec.") from None


def _import(name: str) -> ModuleType:
    make_importable(Path.cwd())  # as `python -m rlhf` does
    return importlib.import_module(name)


def stored(spec: Any) -> str:
    """Text that finds this again from any working directory or, failing that, a description in <brackets>."""
    if isinstance(spec, str):
        where, _, name = spec.rpartition(":")
        return f"{Path(where).expanduser().resolve()}:{name}" if where.endswith(".py") else spec
    module, name = sys.modules.get(getattr(spec, "__module__", None) or ""), name_of(spec)
    file = getattr(module, "__file__", None)
    # A script cannot be imported safely: it may be the one that calls `train`.
    if module and file and module.__name__ != "__main__" and getattr(module, name, None) is spec:
        if module.__name__.startswith("rlhf."):  # our modules may move, and the public name may not
            return f"rlhf:{name}"
        return f"{module.__name__ if module.__package__ else Path(file).resolve()}:{name}"
    return f"<{name}>"


def is_description(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def name_of(function: Callable[..., Any] | object) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")
