"""The rows that a source yields, and the record of how they were read."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlhf.config.data import UTF_8
from rlhf.errors import UsageError

Row = Mapping[str, Any]


class NoPromptColumn(UsageError):
    """The data lacks the column that is to hold the prompt."""


class Rows(NamedTuple):
    """The raw rows of one file or data set, each with its line or row number."""

    origin_format: str  # such as "data.csv, line {}". `origin` fills in a row's number
    numbered: Iterable[tuple[int, Any]]
    is_from_arrow: bool = False  # Arrow gives each object in a column the keys of all the others, as nulls


class Texts(list[Any]):
    """A list that is read as prompts, even if every item looks like the name of a file."""


def origin(origin_format: str, number: int) -> str:
    """Where a row came from, for messages. Only the last {} is filled, since a file's name may contain braces."""
    return str(number).join(origin_format.rsplit("{}", 1))


@dataclass
class Reading:
    """The state of reading one source: what to look for, and what happened, which `rlhf check` reports."""

    is_wanted: Callable[[str], bool] = lambda _: True  # whether a column with this name can hold the prompt
    encoding: str = UTF_8  # of text files
    sources: list[str] = field(default_factory=list)  # each file or data set, and how it was read
    shape: str = ""  # where in a row the prompt was found
    dropped: Counter[str] = field(default_factory=Counter)  # row counts, by the reason for dropping them
    changed: Counter[str] = field(default_factory=Counter)  # row counts, by what was done to them
