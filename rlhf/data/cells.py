"""Reads the value of one cell, undoing what a spreadsheet, pandas or Arrow has done to it."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from rlhf.data.files import MAX_ROW_CHARACTERS

YES = ("true", "1", "yes")
NO = ("false", "0", "no")


class BadContent(Exception):
    """A row's content is invalid. The caller knows which row it is, and turns this into a `UsageError`.

    `args` are the location within the row, such as ", field 'prompt'" or "", and then the problem.
    """


def read_field(name: str, read: Callable[[Any], Any], value: Any) -> Any:
    """Returns `read(value)`, and adds the field's name to the location of any `BadContent`."""
    try:
        return read(value)
    except BadContent as error:
        where, problem = error.args
        raise BadContent(f", field '{name}'{where}", problem) from None


class ErrorCell(str):
    """A cell that a spreadsheet marks as an error, such as `#N/A`, unlike the same characters typed as text."""


def is_empty(value: Any) -> bool:
    """A missing value is null in JSON, NaN in pandas, and blank in a table."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, list | tuple):
        return all(map(is_empty, value))
    if isinstance(value, Mapping):
        return all(map(is_empty, value.values()))
    return value is None or (hasattr(value, "tolist") and is_empty(value.tolist()))


def word_of(value: Any) -> str | None:
    """The cell as a lower-case word, so that `TRUE` equals `True` and `1.0` equals `"1"`. None if it is empty."""
    if isinstance(value, float):
        value = None if math.isnan(value) else f"{value:g}"
    if value is None:
        return None
    return re.sub(r"_|(?<=\w)-", " ", str(value).lower()).strip().removesuffix(".0") or None


def parsed(value: Any) -> Any:
    """Parses a text that holds a list or an object, as JSON or as pandas writes one to CSV. Other texts stay."""
    if not isinstance(value, str):
        return plain(value)
    if not re.match(r"\s*[\[{]", value) or len(value) > MAX_ROW_CHARACTERS:
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape
            return plain(ast.literal_eval(value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def plain(value: Any) -> Any:
    """Converts tuples and NumPy arrays to lists, and NumPy numbers to Python's, at any depth."""
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def without_nulls(value: Any) -> Any:
    """Removes null keys at any depth. Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
