"""This makes the user's objects from entries of the settings, checks them, and describes them for config.yaml."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, TypeVar

from rlhf.config.hooks import HookEntry
from rlhf.errors import UsageError, brief, suggestion
from rlhf.hooks.interfaces import Hook, overrides
from rlhf.hooks.state import state_of
from rlhf.utils import specs
from rlhf.utils.isolation import isolated

Kind = TypeVar("Kind", bound=Hook)


def resolve(spec: Any, role: str) -> Any:
    """What a spec names. An object that was given in its place is returned as it is."""
    return specs.load(spec, role) if isinstance(spec, str) else spec


@isolated()
def make(entry: HookEntry, role: str) -> Any:
    """A class is called with the entry's keywords, and a function gets them at each call."""
    loaded = resolve(entry.spec, role)
    name = specs.name_of(loaded)
    if isinstance(loaded, type):
        try:
            return loaded(**entry.kwargs)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"Cannot make the {role} {name} ({brief(error)}). Check its kwargs.") from error
    if entry.kwargs and not callable(loaded):
        raise UsageError(f"The {role} {name} is made already, so its kwargs have no effect. Give its class.")
    return partial(loaded, **entry.kwargs) if entry.kwargs else loaded


def make_all(entries: Sequence[HookEntry], kind: type[Kind]) -> list[Kind]:
    role = kind.__name__.lower()
    hooks = [make(entry, role) for entry in entries]
    for hook in hooks:
        if not isinstance(hook, kind):
            raise UsageError(f"The {role} {specs.name_of(hook)} is no rlhf.{kind.__name__}. Derive it from that.")
        _check_methods(hook, kind)
        check_state(hook)
    return hooks


def _check_methods(hook: Hook, kind: type[Hook]) -> None:
    """A misspelt method would never be called, and one with other arguments would fail hours in."""
    name = type(hook).__name__
    known = [method for method, value in vars(kind).items() if inspect.isfunction(value)]
    for method in dir(hook):
        if method.startswith("on_") and method not in known and callable(getattr(hook, method)):
            raise UsageError(f"{name}.{method} would never be called.{suggestion(method, known)} Choose from {known}.")
    if not overrides(hook, *known):
        raise UsageError(f"{name} would never be called. Give it one of the methods {known}.")
    for method in known:
        arguments = list(inspect.signature(getattr(kind, method)).parameters)
        if not takes(getattr(hook, method), len(arguments) - 1):
            raise UsageError(f"{name}.{method} has other arguments. Write it as def {method}({', '.join(arguments)}).")


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether a plain call with this many arguments would run it."""
    bound = function if isinstance(function, partial) else partial(function)
    try:
        inspect.signature(bound.func).bind(*bound.args, *range(count), **bound.keywords)
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        pass
    return not inspect.iscoroutinefunction(function)


def check_state(hook: Hook) -> None:
    state_of(hook)
    if overrides(hook, "state_dict") and not overrides(hook, "load_state_dict"):
        raise UsageError(f"{type(hook).__name__} has a state_dict, but cannot take it back. Add load_state_dict.")


def stored_entry(entry: HookEntry) -> dict[str, Any]:
    """The entry as config.yaml stores it. One of our own connectors can be made again from its fields."""
    spec = entry.spec
    if is_dataclass(spec) and not isinstance(spec, type) and type(spec).__module__.startswith("rlhf."):
        kwargs = {field.name: getattr(spec, field.name) for field in fields(spec) if field.init}
        return {"spec": specs.stored(type(spec)), "kwargs": kwargs}
    return {"spec": specs.stored(spec), "kwargs": entry.kwargs}
