"""This finds a data column by its name, however the header spells it."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from rlhf.errors import UsageError


class AmbiguousColumn(UsageError):
    """Several columns match one name."""


@lru_cache(maxsize=1024)  # every row has the same few columns
def plain_name(column: str) -> str:
    """'Target Topic?' → 'target_topic'. Other punctuation stays, since 'Prompt #' holds no prompts."""
    return re.sub(r"[\s_-]+", "_", str(column).lower().strip().rstrip("?: "))


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column with exactly this name, or else the only one with the same plain name."""
    if name in columns:
        return name
    matches = columns_among((plain_name(name),), tuple(columns))
    if len(matches) > 1:
        raise AmbiguousColumn(f"Any of the columns {list(matches)!r:.300} could be '{name}'. Rename all but one.")
    return matches[0] if matches else None


def column_value(row: Mapping[str, Any], name: str) -> Any:
    """None if the row has no such column."""
    return row.get(find_column(name, row) or name)


@lru_cache(maxsize=1024)
def columns_among(names: tuple[str, ...], columns: tuple[str, ...]) -> tuple[str, ...]:
    """The columns that have one of these plain names, in the order of the names."""
    return tuple(column for name in names for column in columns if plain_name(column) == name)
