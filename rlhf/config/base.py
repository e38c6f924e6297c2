"""The base class of all settings, and the marks that say which ones a resume may change."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.fields import FieldInfo


def path_as_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


PathAsText = BeforeValidator(path_as_text)

# A resume refuses a change to any setting whose type has neither of these marks.
MAY_CHANGE = "may change on a resume"
FINGERPRINTED = "a checkpoint compares its content, so its files may move"

Value = TypeVar("Value")
MayChange = Annotated[Value, MAY_CHANGE]  # affects only rounding, reporting, or when the training stops
Source = Annotated[Any, PathAsText, FINGERPRINTED]  # data or a model: a path, a hub name, or an object in memory


class Settings(BaseModel):
    """Values are checked and converted here, so Python, YAML and flags obey the same rules."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_assignment=True,
    )

    @classmethod
    def leaves(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Yields every setting with its dotted name, those of nested groups included."""
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Settings):
                yield from ((f"{name}.{inner}", leaf) for inner, leaf in field.default.leaves())
            else:
                yield name, field

    @classmethod
    def marked(cls, mark: str) -> set[str]:
        """Returns the dotted names of the settings that have this mark."""
        return {name for name, field in cls.leaves() if mark in field.metadata}


def as_list(value: Any) -> Any:
    """Lets a setting that takes a list take a single item too."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_entries(value: Any) -> list[Any]:
    """Lets a list of entries take bare specs."""
    return [as_entry(item) for item in as_list(value)]


def as_entry(value: Any) -> Any:
    """Turns a bare spec into `{"spec": spec}`."""
    if isinstance(value, Mapping | Settings):
        return value
    return {"spec": os.fspath(value) if isinstance(value, os.PathLike) else value}
