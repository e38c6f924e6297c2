"""Rows on their way from a source, and the account of how they were read."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlhf.config.data import UTF_8


class Rows(NamedTuple):
    place: str  # with a row's number in the place of its last {}, this is where it stands
    numbered: Iterable[tuple[int, Any]]
    is_from_arrow: bool = False  # then each object in a column has the keys of all the others


class Texts(list[Any]):
    """Prompts, even if every one of them looks like the name of a file."""


def origin(place: str, number: int) -> str:
    return str(number).join(place.rsplit("{}", 1))


@dataclass
class Reading:
    is_wanted: Callable[[str], bool] = lambda _: True  # whether a table's header with this name is the one sought
    encoding: str = UTF_8  # of text files
    sources: list[str] = field(default_factory=list)  # each file or data set, and how it was read
    shape: str = ""  # where in a row the prompt was found
    dropped: Counter[str] = field(default_factory=Counter)  # how many rows, by what they were
    changed: Counter[str] = field(default_factory=Counter)  # how many rows, by what was done to them
