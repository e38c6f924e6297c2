"""Rows of any source → checked prompts."""

import hashlib
import json
import logging
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rlhf.data import shapes
from rlhf.data.cells import BadContent
from rlhf.data.conversations import content_of, without_answer
from rlhf.data.row_reader import Dropped, ReadOptions, RowReader, Splitter, selected
from rlhf.data.rows import Reading, origin
from rlhf.data.sources import read_rows
from rlhf.data.tool_use import without_padding
from rlhf.episode import Observation, Prompt
from rlhf.errors import UsageError, counted
from rlhf.utils.columns import AmbiguousColumn
from rlhf.utils.seeding import Stream, generator

log = logging.getLogger(__name__)


class Prompts(Sequence[Prompt]):
    """Kept by column, since a million rows as objects would take gigabytes. Each has every column, or None there."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self._contents: list[Observation] = []
        self._columns: dict[str, list[Any]] = {}
        self._numbers = array("q")
        self._starts: list[int] = []  # of the runs of rows that have one place
        self._places: list[str] = []
        self._chosen: Sequence[int] | None = None

    def add(self, content: Observation, columns: Mapping[str, Any], place: str, number: int) -> None:
        if not self._places or place is not self._places[-1]:
            self._starts.append(len(self._contents))
            self._places.append(place)
        if not columns.keys() <= self._columns.keys():
            self._columns |= {name: [None] * len(self._contents) for name in columns if name not in self._columns}
        for name, values in self._columns.items():
            values.append(columns.get(name))
        self._contents.append(content)
        self._numbers.append(number)

    def only(self, rows: Iterable[int]) -> "Prompts":
        part = Prompts(self.reading)
        vars(part).update(vars(self))
        part._chosen = array("q", map(self._rows.__getitem__, rows))
        return part

    @property
    def _rows(self) -> Sequence[int]:
        return range(len(self._contents)) if self._chosen is None else self._chosen

    def contents(self) -> Iterator[Observation]:
        return map(self._contents.__getitem__, self._rows)

    def clusters(self, by_columns: bool = False) -> Sequence[int]:
        """For each row a number, which copies of a prompt share. They count up from 0."""
        numbers: dict[object, int] = {}
        keys = map(task_of, self) if by_columns else map(_key, self.contents())
        return array("q", (numbers.setdefault(key, len(numbers)) for key in keys))

    def digest(self) -> str:
        """Stored runs depend on it."""
        digest = hashlib.sha256()
        for line in self.as_json_lines(None):
            digest.update(line.encode())
        return digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.only(range(len(self))[index])
        row = self._rows[index]
        where = origin(self._places[bisect_right(self._starts, row) - 1], self._numbers[row])
        return Prompt(self._contents[row], {name: values[row] for name, values in self._columns.items()}, where)

    def __reduce__(self) -> tuple[Any, ...]:
        """A part travels without the rest."""
        return read_prompts, (list(self),)

    def as_json_lines(self, column: str | None) -> Iterator[str]:
        """The lines of a file that reads back as these prompts. A value that JSON lacks is written as text."""
        encode, name = json.JSONEncoder(default=str).encode, column or shapes.OURS[0]
        for row in self._rows:
            yield encode({name: self._contents[row], **{key: own[row] for key, own in self._columns.items()}}) + "\n"


def read_prompts(
    source: Any,
    column: str | None = None,
    setting: str = "prompts",
    held_out: bool = False,
    split: Splitter | None = None,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    is_quiet: bool = False,
) -> Prompts:
    if isinstance(source, Prompts):
        return source
    reading = Reading(shapes.is_wanted(column), options.encoding)
    prompts = Prompts(reading)
    for given in read_rows(source, setting, reading, held_out):
        place, rows, is_from_arrow = selected(given, column, split, reading)
        reader = RowReader(column, split, options, reading)  # each file may have its own shape
        for number, row in rows:
            if isinstance(row, Prompt):
                prompts.add(row.content, row.columns, row.origin, number)
                continue
            try:
                if is_from_arrow and isinstance(row, dict):
                    row = without_padding(row)
                content, columns = reader.read(row, place, number)
            except Dropped as cause:
                reading.dropped[str(cause)] += 1
                continue
            except BadContent as fault:
                raise UsageError(f"{origin(place, number)}{fault.args[0]}: {fault.args[1]}") from None
            except RecursionError:  # JSON in a cell is not seen by the checks of a file's rows
                raise UsageError(f"{origin(place, number)}: the row is nested too deeply. Flatten it.") from None
            except AmbiguousColumn as fault:
                raise UsageError(f"{origin(place, number)}: {fault}") from None
            prompts.add(content, columns, place, number)
    where = f"'{source}'" if isinstance(source, str) else setting
    if not is_quiet:
        _point_out(reading, where, logging.WARNING if split else logging.INFO)
    if not prompts:
        why = f" that can be used ({'; '.join(+reading.dropped)})" if split and +reading.dropped else ""
        raise UsageError(f"{where} has no rows{why}. Give at least one prompt.")
    return prompts


def _point_out(reading: Reading, where: str, level_of_drops: int) -> None:
    for what, count in (+reading.dropped).items():
        log.log(level_of_drops, f"{where}: {count} {'row was' if count == 1 else 'rows were'} dropped ({what}).")
    for what, count in reading.changed.items():
        log.info(f"{where}: {counted(count, 'row')} {what}.")


def checked_content(value: Any, where: str) -> Observation:
    """Of what a connector has made. It stays as it is."""
    try:
        if isinstance(content := content_of(value), list):
            without_answer(content)
    except BadContent as fault:
        raise UsageError(f"{where}{fault.args[0]}: {fault.args[1]}") from None
    return value


def _key(content: Observation) -> object:
    return content if isinstance(content, str) else (json.dumps(content, default=str),)


def task_of(prompt: Prompt) -> str:
    """With an environment, rows are copies only `by_columns`: one prompt may go with many secrets."""
    return json.dumps([prompt.content, prompt.columns], default=str)


def prompt_order(size: int, start: int, count: int, seed: int) -> list[int]:
    """`count` row numbers from place `start` of an endless stream that shuffles the data set once for each pass."""
    passes = range(start // size, (start + count - 1) // size + 1)
    shuffled = {number: generator(seed, Stream.PROMPT_ORDER, number).permutation(size) for number in passes}
    return [int(shuffled[place // size][place % size]) for place in range(start, start + count)]
