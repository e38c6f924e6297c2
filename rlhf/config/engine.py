"""The setting that chooses the inference engine."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from rlhf.config.base import MayChange, Settings, as_entry
from rlhf.config.hooks import HookEntry

LOCAL = "local"


def _local_or_entry(value: Any) -> Any:
    return value if value == LOCAL else HookEntry.model_validate(as_entry(value))


class EngineSettings(Settings):
    engine: MayChange[Annotated[Any, BeforeValidator(_local_or_entry)]] = LOCAL
    """The inference engine: `local`, or your own `rlhf.Engine` as an object, a class, a spec, or `{spec, kwargs}`."""
