"""The settings that plug in the user's code: callbacks, reducers and connectors."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from rlhf.config.base import MayChange, Settings, as_entries


class HookEntry(Settings):
    spec: Any
    """An object, a class, `file.py:name` or `package.module:name`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class, or for each call of a function."""


HookEntries = Annotated[list[HookEntry], BeforeValidator(as_entries)]


def _by_name(value: Any) -> Any:
    if not isinstance(value, Mapping | None):
        raise ValueError('reducers maps names to reducers. Give it as {"median": "statistics:median"}')
    return value or {}


class CallbackSettings(Settings):
    callbacks: MayChange[HookEntries] = Field(default_factory=list)
    """`rlhf.Callback`s, which are called in this order at each event of the run."""
    reducers: Annotated[dict[str, Any], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """Maps names to functions, classes or specs, which add to or replace the reducers of `run.log` and the timers."""


class HookSettings(CallbackSettings):
    connectors: HookEntries = Field(default_factory=list)
    """`rlhf.Connector`s, which transform each observation, action and reward, in this order."""
