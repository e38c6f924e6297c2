"""What every branch of the tree of settings has in common."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.fields import FieldInfo


def path_as_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


PathAsText = BeforeValidator(path_as_text)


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
        """Every setting, under its dotted name."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                yield from ((f"{name}.{inner}", leaf) for inner, leaf in field.annotation.leaves())
            else:
                yield name, field


def as_list(value: Any) -> Any:
    """Lets a setting that takes several items take a lone one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_entries(value: Any) -> list[Any]:
    """Lets a list of entries take bare specs."""
    return [as_entry(item) for item in as_list(value)]


def as_entry(value: Any) -> Any:
    if isinstance(value, Mapping | Settings):
        return value
    return {"spec": os.fspath(value) if isinstance(value, os.PathLike) else value}
