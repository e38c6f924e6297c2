"""Finding a column by its name, however a header spells it."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from rlhf.errors import UsageError


class AmbiguousColumn(UsageError):
    pass


@lru_cache(maxsize=1024)  # every row asks for the same few
def plain_name(column: str) -> str:
    """'Target Topic?' → 'target_topic'. Other marks stay, since 'Prompt #' holds no prompts."""
    return re.sub(r"[\s_-]+", "_", str(column).lower().strip().rstrip("?: "))


def find_column(name: str, columns: Iterable[str]) -> str | None:
    return _find(name, tuple(columns))


def column_value(row: Mapping[str, Any], name: str) -> Any:
    """None if the row has no such column."""
    return row.get(find_column(name, row) or name)


@lru_cache(maxsize=1024)
def columns_among(names: tuple[str, ...], columns: tuple[str, ...]) -> tuple[str, ...]:
    """Those of the columns that have one of these plain names, in the order of the names."""
    return tuple(column for name in names for column in columns if plain_name(column) == name)


@lru_cache(maxsize=1024)
def _find(name: str, columns: tuple[str, ...]) -> str | None:
    if name in columns:
        return name
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(alike) > 1:
        raise AmbiguousColumn(f"Any of the columns {alike!r:.300} could be '{name}'. Rename all but one.")
    return alike[0] if alike else None
