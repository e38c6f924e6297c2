"""This converts between specs, `file.py:name` or `package.module:name`, and the user's Python objects."""

import importlib
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UsageError, brief, suggestion
from rlhf.utils.isolation import INTERRUPTIONS, preserve_modes
from rlhf.utils.script_imports import make_importable, run_file


def is_spec(text: str) -> bool:
    _, colon, name = text.rpartition(":")
    return bool(colon) and all(part.isidentifier() for part in name.split("."))


def is_url(spec: Any) -> bool:
    return isinstance(spec, str) and spec.lower().startswith(("http://", "https://"))


def load(spec: str, role: str) -> Any:
    """Imports what the spec names. `role` is what an error message calls it, such as 'reward'."""
    source, _, name = spec.rpartition(":")
    if not is_spec(spec):
        is_built_in = spec in importlib.import_module("rlhf").__all__
        form = f"rlhf:{spec}" if is_built_in else "file.py:name or package.module:name"
        raise UsageError(f"The {role} '{spec}' is no spec. Write it as {form}.")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UsageError(f"The {role} file '{source}' does not exist. Check the path; we are in {Path.cwd()}.")
    try:
        with preserve_modes():
            module = run_file(Path(source).expanduser().resolve()) if source.endswith(".py") else _import(source)
    except INTERRUPTIONS:
        raise
    except BaseException as error:
        raise UsageError(f"Cannot import '{source}' for the {role} '{spec}' ({brief(error)}). Fix it.") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = suggestion(name, dir(module))
        raise UsageError(f"'{source}' has no function or class '{name}'.{hint} Check the {role}'s spec.") from None


def _import(name: str) -> ModuleType:
    make_importable(Path.cwd())  # as `python -m rlhf` does
    return importlib.import_module(name)


def stored(spec: Any) -> str:
    """A spec that finds this object from any working directory or, failing that, a description in <brackets>."""
    if isinstance(spec, str):
        source, _, name = spec.rpartition(":")
        return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else spec
    module = sys.modules.get(getattr(spec, "__module__", None) or "")
    name = name_of(spec)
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
