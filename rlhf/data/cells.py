"""What one cell of a row holds, once a spreadsheet, pandas or Arrow has had it."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from rlhf.data.files import LONGEST_ROW


class BadContent(Exception):
    """The caller knows where it stands. `args` are any place within it, and what is wrong."""


class ErrorCell(str):
    """One that a spreadsheet marks as an error, such as `#N/A`. The same letters may also be typed as text."""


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
    """As a spreadsheet, JSON or a form may have it. None for an empty cell."""
    if isinstance(value, float):
        value = None if math.isnan(value) else f"{value:g}"
    word = "" if value is None else re.sub(r"_|(?<=\w)-", " ", str(value).lower()).strip().removesuffix(".0")
    return word or None


def parsed(value: Any) -> Any:
    """The list or object that a text spells, in JSON or as pandas writes one to a CSV file. Anything else stays."""
    if not isinstance(value, str):
        return plain(value)
    if not re.match(r"\s*[\[{]", value) or len(value) > LONGEST_ROW:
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
    """With lists for tuples and NumPy's arrays, and Python's numbers for NumPy's."""
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
