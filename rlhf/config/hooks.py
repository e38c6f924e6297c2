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
    """Objects that are told of each event of the run, in this order."""
    reducers: Annotated[dict[str, Any], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """Name → a function, class or spec. These add to the reducers of `run.log` and the timers, or replace them."""


class HookSettings(CallbackSettings):
    connectors: HookEntries = Field(default_factory=list)
    """Steps that change each observation, action and reward, in this order."""
