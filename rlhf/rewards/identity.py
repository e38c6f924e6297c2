"""Telling whether a reward function is still the one that a checkpoint was trained with."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from rlhf.rewards.specs import stored_spec

INSTALLED = {"site-packages", "dist-packages"}


def code_digest(spec: str | Callable[..., Any], function: Callable[..., Any]) -> str:
    """Empty for a library's function, which is known by its name so that the library may be upgraded."""
    stored = stored_spec(spec)
    if stored.startswith("<"):
        return _digest(_identity(function))
    where, _, name = stored.rpartition(":")
    file = where if where.endswith(".py") else getattr(sys.modules.get(where), "__file__", None)
    if (
        not file
        or not file.endswith(".py")
        or INSTALLED & set(Path(file).parts)
        or Path(file).parent.name == "reward_models"
    ):
        return ""
    return _digest(_source_behind(name.partition(".")[0], Path(file)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _source_behind(name: str, file: Path) -> str:
    """The statements that define the name, or anything that it uses, without their comments and layout."""
    statements = ast.parse(file.read_bytes()).body
    wanted: set[str] = set()
    reached, used = {name}, []
    while reached - wanted:
        wanted |= reached
        used = [statement for statement in statements if _defined_by(statement) & wanted]
        reached = {node.id for statement in used for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return "\n".join(map(ast.unparse, used))


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return set()


def _identity(value: Any) -> str:
    """Enough of a callable to tell it from another of the same name: its code, and the plain values bound to it."""
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_identity(constant) for constant in value.co_consts]))
    if isinstance(value, partial):
        return repr([_identity(part) for part in (value.func, *value.args, *value.keywords.values())])
    if inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        bound = [*(value.__defaults__ or ()), *closure.nonlocals.values(), *closure.globals.values()]
        return repr([_identity(value.__code__), *(item for item in bound if isinstance(item, str | int | float))])
    if isinstance(value, str | int | float):
        return repr(value)
    attributes = getattr(getattr(value, "__self__", value), "__dict__", {}).values()
    return repr([type(value).__name__, *(item for item in attributes if isinstance(item, str | int | float))])
