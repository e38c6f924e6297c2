"""`read_prompts` reads any source into `Prompts`, the checked data set that every command uses."""

import hashlib
import json
import logging
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlhf.data import shapes
from rlhf.data.cells import BadContent
from rlhf.data.conversations import content_of, without_answer
from rlhf.data.row_reader import Dropped, ReadOptions, RowReader, Splitter, select_rows
from rlhf.data.rows import Reading, Row, origin
from rlhf.data.sources import read_rows
from rlhf.data.tool_use import without_padding
from rlhf.episode import Observation, Prompt
from rlhf.errors import UsageError, counted
from rlhf.utils.columns import AmbiguousColumn
from rlhf.utils.seeding import Stream, generator

log = logging.getLogger(__name__)


class Prompts(Sequence[Prompt]):
    """A data set of prompts, stored by column, since a million rows as objects would take gigabytes.

    Every row has every column, with None where its source had no value.
    """

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self._contents: list[Observation] = []
        self._columns: dict[str, list[Any]] = {}
        self._numbers = array("q")
        self._origin_starts: list[int] = []  # the first row of each stretch of rows that share an origin format
        self._origin_formats: list[str] = []
        self._subset: Sequence[int] | None = None  # set in a view that `select` has made

    def add(self, content: Observation, columns: Row, origin_format: str, number: int) -> None:
        if not self._origin_formats or origin_format is not self._origin_formats[-1]:
            self._origin_starts.append(len(self._contents))
            self._origin_formats.append(origin_format)
        if not columns.keys() <= self._columns.keys():
            self._columns |= {name: [None] * len(self._contents) for name in columns if name not in self._columns}
        for name, values in self._columns.items():
            values.append(columns.get(name))
        self._contents.append(content)
        self._numbers.append(number)

    def select(self, rows: Iterable[int]) -> "Prompts":
        """A view of these rows, which shares the data."""
        view = Prompts(self.reading)
        vars(view).update(vars(self))
        view._subset = array("q", map(self._rows.__getitem__, rows))
        return view

    @property
    def _rows(self) -> Sequence[int]:
        return range(len(self._contents)) if self._subset is None else self._subset

    def contents(self) -> Iterator[Observation]:
        return map(self._contents.__getitem__, self._rows)

    def clusters(self, by_columns: bool = False) -> Sequence[int]:
        """For each row, the number of its distinct prompt, counted from 0. With `by_columns`, the columns count too."""
        numbers: dict[object, int] = {}
        keys = map(task_of, self) if by_columns else map(_content_key, self.contents())
        return array("q", (numbers.setdefault(key, len(numbers)) for key in keys))

    @property
    def parts(self) -> Mapping[str, "Prompts"]:
        """The named sets that these rows are made of. A lone set has the name ""."""
        return {"": self}

    def set_of(self, row: int) -> str:
        return ""

    def interleaved(self, start: int, count: int) -> list[tuple[str, int]]:
        """For `count` draws from position `start` on: the set, and how many of its rows were drawn before."""
        return [("", position) for position in range(start, start + count)]

    def order(self, start: int, count: int, seed: int) -> list[int]:
        """`count` rows, from position `start` of the endless stream in which a run draws them."""
        return prompt_order(len(self), start, count, seed)

    def chances(self) -> np.ndarray | None:
        """Each row's chance in a random draw, unless all have the same."""
        return None

    def frequencies(self, rows: Sequence[int]) -> np.ndarray:
        """For examples that are made of these rows, how often an epoch draws each. The mean is 1."""
        return np.ones(len(rows))

    def digest(self) -> str:
        """A hash of all rows. Stored runs depend on its value."""
        digest = hashlib.sha256()
        for line in self.as_json_lines(None):
            digest.update(line.encode())
        return digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.select(range(len(self))[index])
        row = self._rows[index]
        where = origin(self._origin_formats[bisect_right(self._origin_starts, row) - 1], self._numbers[row])
        return Prompt(self._contents[row], {name: values[row] for name, values in self._columns.items()}, where)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the rows of a view, and not the data that it shares."""
        return read_prompts, (list(self),)

    def as_json_lines(self, column: str | None) -> Iterator[str]:
        """The lines of a file that reads back as these prompts. A value that JSON lacks is written as text."""
        encode = json.JSONEncoder(default=str).encode
        name = column or "prompt"
        for row in self._rows:
            columns = {key: values[row] for key, values in self._columns.items()}
            yield encode({name: self._contents[row], **columns}) + "\n"


def read_prompts(
    source: Any,
    column: str | None = None,
    setting: str = "prompts",
    held_out: bool = False,
    split: Splitter | None = None,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    is_quiet: bool = False,
) -> Prompts:
    """Reads and checks every row of a source.

    `column` names the prompt's column, or is a template over several. `setting` names the source in messages.
    `held_out` takes the held-out split of a source that has several. `split` reads a supervised command's labels.
    """
    if isinstance(source, Prompts):
        return source
    reading = Reading(shapes.is_wanted(column), options.encoding)
    prompts = Prompts(reading)
    for file_rows in read_rows(source, setting, reading, held_out):
        origin_format, rows, is_from_arrow = select_rows(file_rows, column, split, reading)
        reader = RowReader(column, split, options, reading)  # each file may have its own shape
        for number, row in rows:
            if isinstance(row, Prompt):
                prompts.add(row.content, row.columns, row.origin, number)
                continue
            try:
                if is_from_arrow and isinstance(row, dict):
                    row = without_padding(row)
                content, columns = reader.read(row, origin_format, number)
            except Dropped as reason:
                reading.dropped[str(reason)] += 1
                continue
            except BadContent as error:
                raise UsageError(f"{origin(origin_format, number)}{error.args[0]}: {error.args[1]}") from None
            except RecursionError:  # JSON in a cell is not seen by the checks of a file's rows
                raise UsageError(
                    f"{origin(origin_format, number)}: the row is nested too deeply. Flatten it."
                ) from None
            except AmbiguousColumn as error:
                raise UsageError(f"{origin(origin_format, number)}: {error}") from None
            prompts.add(content, columns, origin_format, number)
    where = f"'{source}'" if isinstance(source, str) else setting
    if not is_quiet:
        _log_changes(reading, where, logging.WARNING if split else logging.INFO)
    if not prompts:
        reasons = +reading.dropped  # the plus removes counts of zero
        why = f" that can be used ({'; '.join(reasons)})" if split and reasons else ""
        raise UsageError(f"{where} has no rows{why}. Give at least one prompt.")
    return prompts


def _log_changes(reading: Reading, where: str, drop_level: int) -> None:
    for what, count in (+reading.dropped).items():
        log.log(drop_level, f"{where}: {count} {'row was' if count == 1 else 'rows were'} dropped ({what}).")
    for what, count in reading.changed.items():
        log.info(f"{where}: {counted(count, 'row')} {what}.")


def checked_content(value: Any, where: str) -> Observation:
    """Checks a prompt that a connector has made, and returns it unchanged."""
    try:
        content = content_of(value)
        if isinstance(content, list):
            without_answer(content)
    except BadContent as error:
        raise UsageError(f"{where}{error.args[0]}: {error.args[1]}") from None
    return value


def _content_key(content: Observation) -> object:
    """A hashable key. A conversation's is a tuple, so that it differs from a text with the same JSON."""
    return content if isinstance(content, str) else (json.dumps(content, default=str),)


def task_of(prompt: Prompt) -> str:
    """A key for a prompt together with its columns. An environment may pose many tasks with one prompt."""
    return json.dumps([prompt.content, prompt.columns], default=str)


def prompt_order(size: int, start: int, count: int, seed: int) -> list[int]:
    """Returns `count` row indices, from position `start` of an endless stream that reshuffles for each epoch."""
    epochs = range(start // size, (start + count - 1) // size + 1)
    shuffled = {epoch: generator(seed, Stream.PROMPT_ORDER, epoch).permutation(size) for epoch in epochs}
    return [int(shuffled[position // size][position % size]) for position in range(start, start + count)]
