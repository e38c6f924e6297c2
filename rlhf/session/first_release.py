"""What the checkpoints of the first release hold that is now made otherwise: its split, and its digests of code."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, cast

from rlhf.config.tree import Config
from rlhf.data.held_out import MAX_HELD_OUT
from rlhf.data.prompts import Prompts
from rlhf.rewards.specs import is_url, names_a_function, stored_spec
from rlhf.utils.code_identity import PREFIX
from rlhf.utils.seeding import Stream, generator

INSTALLED = {"site-packages", "dist-packages"}
PLAIN = str | int | float | tuple | frozenset  # a list or a dict may be a cache, which changes as the reward runs


def hold_out(prompts: Prompts, seed: int, by_columns: bool) -> tuple[Prompts, Prompts]:
    """A seeded tenth of the distinct prompts, with all their copies."""
    of_rows = prompts.clusters(by_columns)
    if (distinct := max(of_rows) + 1) == 1:
        return prompts, prompts
    count = min(max(distinct // 10, 1), MAX_HELD_OUT)
    held = set(generator(seed, Stream.HOLD_OUT).permutation(distinct)[:count].tolist())
    training = prompts.select(row for row, number in enumerate(of_rows) if number not in held)
    return training, prompts.select(row for row, number in enumerate(of_rows) if number in held)


def with_its_digests(fingerprints: dict[str, str], config: Config, state: Mapping[str, Any]) -> dict[str, str]:
    """Where a checkpoint's `state` has a digest of the first release, there is now one to compare with that."""
    entries: dict[str, Any] = {f"the code or model of reward[{n}]": entry for n, entry in enumerate(config.reward)}
    entries |= {f"the code of tools[{n}]": entry for n, entry in enumerate(config.tools)}
    entries |= {"the code of environment": config.environment} if config.environment else {}
    updated = dict(fingerprints)
    for name, stored in state.get("reward_fingerprints", {}).items():
        spec = entries[name].spec if name in entries else None
        is_code = spec is not None and not is_url(spec) and (not isinstance(spec, str) or names_a_function(spec))
        if is_code and not stored.startswith(PREFIX):
            updated[name] = stored and _code_digest(cast(Any, spec))  # none, if it was taken for a library's
            updated[f"{name}, or what it calls"] = fingerprints[name]
    return updated


def _code_digest(spec: str | Callable[..., Any]) -> str:
    """Empty for a library's function, which is known by its name so that the library may be upgraded."""
    stored = stored_spec(spec)
    if stored.startswith("<"):
        return _digest(_identity(spec))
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


def _defined_by(node: ast.AST) -> set[str]:
    """The names that a statement binds or may change. A script's own block does not run when it is imported."""
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias(name=name, asname=other):
            return {other or name.partition(".")[0]}
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
            return set()
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return {inner.id for inner in ast.walk(owner) if isinstance(inner, ast.Name)}
        case ast.Lambda() | ast.comprehension():  # their variables are their own
            return set()
    return set().union(*map(_defined_by, ast.iter_child_nodes(node)))


def _identity(value: Any) -> str:
    """Enough of a callable to tell it from another of the same name: its code, and the plain values bound to it."""
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_identity(constant) for constant in value.co_consts]))
    if isinstance(value, partial):
        return repr([_identity(part) for part in (value.func, *value.args, *value.keywords.values())])
    if inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        bound = [*(value.__defaults__ or ()), *closure.nonlocals.values(), *closure.globals.values()]
        return repr([_identity(value.__code__), *(_identity(item) for item in bound if isinstance(item, PLAIN))])
    if isinstance(value, tuple | frozenset):
        items = [_identity(item) for item in value if isinstance(item, PLAIN)]
        return repr(items if isinstance(value, tuple) else sorted(items))
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, type):
        members = (item for own in value.__mro__ if own.__module__ == value.__module__ for item in vars(own).values())
        unwrapped = (item.fget if isinstance(item, property) else getattr(item, "__func__", item) for item in members)
        return repr([_identity(item) for item in unwrapped if inspect.isfunction(item) or isinstance(item, PLAIN)])
    attributes = getattr(getattr(value, "__self__", value), "__dict__", {}).values()
    return repr([type(value).__name__, *(_identity(item) for item in attributes if isinstance(item, PLAIN))])
