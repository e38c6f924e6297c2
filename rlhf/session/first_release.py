"""Recomputes the first release's held-out split and code digests, so that its checkpoints can be resumed."""

import ast
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from rlhf.config.tree import Config
from rlhf.data.held_out import MAX_HELD_OUT
from rlhf.data.prompts import Prompts
from rlhf.rewards.specs import names_a_function, stored_spec
from rlhf.session.fingerprints import text_digest
from rlhf.utils.code_identity import PREFIX
from rlhf.utils.seeding import Stream, generator
from rlhf.utils.specs import is_url

INSTALLED = {"site-packages", "dist-packages"}
PLAIN = str | int | float | tuple | frozenset  # a list or a dict may be a cache, which changes as the reward runs


def hold_out(prompts: Prompts, seed: int, by_columns: bool) -> tuple[Prompts, Prompts]:
    """Splits off a seeded tenth of the distinct prompts, with all their copies. Returns (training, held-out)."""
    cluster_of_row = prompts.clusters(by_columns)
    distinct = max(cluster_of_row) + 1
    if distinct == 1:
        return prompts, prompts
    count = min(max(distinct // 10, 1), MAX_HELD_OUT)
    held_out = set(generator(seed, Stream.HOLD_OUT).permutation(distinct)[:count].tolist())
    training = prompts.select(row for row, cluster in enumerate(cluster_of_row) if cluster not in held_out)
    return training, prompts.select(row for row, cluster in enumerate(cluster_of_row) if cluster in held_out)


def with_first_release_digests(
    fingerprints: dict[str, str], config: Config, state: Mapping[str, Any]
) -> dict[str, str]:
    """Where the checkpoint has a first-release digest, puts one that is computed the same way in `fingerprints`.

    `state` is empty if there is no checkpoint.
    """
    if not state:
        return fingerprints
    specs: dict[str, Any] = {f"the code or model of reward[{n}]": entry.spec for n, entry in enumerate(config.reward)}
    specs |= {f"the code of tools[{n}]": entry.spec for n, entry in enumerate(config.tools)}
    specs["the code of environment"] = config.environment and config.environment.spec
    updated = dict(fingerprints)
    for name, stored in state["reward_fingerprints"].items():
        spec: Any = specs.get(name)
        is_code = spec is not None and not is_url(spec) and (not isinstance(spec, str) or names_a_function(spec))
        if is_code and not stored.startswith(PREFIX):
            updated[name] = stored and _code_digest(spec)  # stays empty if it counted as a library's code
            updated[f"{name}, or what it calls"] = fingerprints[name]
    return updated


def _code_digest(spec: str | Callable[..., Any]) -> str:
    """Returns "" for a library's function, which is known by its name so that the library may be upgraded."""
    stored = stored_spec(spec)
    if stored.startswith("<"):
        return text_digest(_identity(spec))
    where, _, name = stored.rpartition(":")
    file = where if where.endswith(".py") else getattr(sys.modules.get(where), "__file__", None)
    path = Path(file or "")
    if path.suffix != ".py" or INSTALLED & set(path.parts) or path.parent.name == "reward_models":
        return ""
    return text_digest(_source_behind(name.partition(".")[0], path))


def _source_behind(name: str, file: Path) -> str:
    """The statements that define the name, or anything that it uses, without their comments and layout."""
    statements = ast.parse(file.read_bytes()).body
    wanted: set[str] = set()
    reached = {name}
    used = []
    while reached - wanted:
        wanted |= reached
        used = [statement for statement in statements if _defined_by(statement) & wanted]
        reached = _names_in(*used)
    return "\n".join(map(ast.unparse, used))


def _names_in(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _defined_by(node: ast.AST) -> set[str]:
    """The names that a statement binds or may change. A `__main__` block does not run on import, so binds none."""
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias(name=name, asname=other):
            return {other or name.partition(".")[0]}
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
            return set()
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return _names_in(node)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return _names_in(owner)
        case ast.Lambda() | ast.comprehension():  # their variables are local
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
        members = (
            item for base in value.__mro__ if base.__module__ == value.__module__ for item in vars(base).values()
        )
        unwrapped = (item.fget if isinstance(item, property) else getattr(item, "__func__", item) for item in members)
        return repr([_identity(item) for item in unwrapped if inspect.isfunction(item) or isinstance(item, PLAIN)])
    attributes = getattr(getattr(value, "__self__", value), "__dict__", {}).values()
    return repr([type(value).__name__, *(_identity(item) for item in attributes if isinstance(item, PLAIN))])
