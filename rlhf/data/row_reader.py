"""One row → its prompt, with all that the model is to read of it, and its other columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlhf.config.data import UTF_8
from rlhf.data import context, shapes, threads
from rlhf.data.cells import ErrorCell, word_of
from rlhf.data.conversations import cell_content, without_answer
from rlhf.data.rows import Reading, Rows, origin
from rlhf.episode import Message, Observation
from rlhf.utils.columns import plain_name

ANSWER_COLUMN = "reference"
SCORED_AGAINST = (ANSWER_COLUMN, "answer", "ground_truth", "label", "labels", "solution", "expected_answer")

Split = tuple[Observation, dict[str, Any]]  # a prompt, and its columns


class Splitter(NamedTuple):
    """How a command that needs more than prompts reads its rows."""

    # Gets what stands for the prompt, the rest of the row, and whether the prompt is what a pair's sides begin with.
    split: Callable[[Observation, dict[str, Any], bool], Split]
    # Gets a file's rows, the columns of a message if each row is one, and the column for the prompt if that is named.
    select: Callable[[Rows, threads.Layout | None, str | None, Reading], Rows]
    columns: tuple[str, ...]  # those that the user has named for it


@dataclass(frozen=True)
class ReadOptions:
    """What a command's other settings mean for its rows."""

    encoding: str = UTF_8
    continues_final_message: bool = False  # unless a row's own chat_template_kwargs say otherwise
    shown_columns: tuple[str, ...] = ()  # a connector puts these into the prompt
    has_environment: bool = False  # it gets the columns, and a passage may be its secret


class Dropped(Exception):
    """A `Splitter` leaves the row out. The text says why."""


def selected(rows: Rows, column: str | None, split: Splitter | None, reading: Reading) -> Rows:
    """What can only be decided from a whole file: which rows form a conversation, and which a command leaves out."""
    first, rows = threads.peeked(rows)
    layout = message_layout(first, column)
    if split:
        return split.select(rows, layout, column, reading)
    return threads.as_conversations(rows, layout, column, reading, threads.prompt_rows) if layout else rows


def message_layout(row: Any, column: str | None) -> threads.Layout | None:
    """The columns of a message, if this row may be one. A row with a `prompt` or a `question` is more than that."""
    layout = threads.layout_of(row, column) if isinstance(row, Mapping) else None
    if layout is None or isinstance(row[layout.text], list) or shapes.fields_of(column or ""):
        return None
    others = (name for name in row if plain_name(name) not in (*threads.TEXT, "conversation"))
    return None if any(map(shapes.is_wanted(None), others)) else layout


class RowReader:
    """One file's rows → prompts and their columns."""

    def __init__(self, column: str | None, split: Splitter | None, options: ReadOptions, reading: Reading) -> None:
        self.column = column
        self.split = split
        self.options = options
        self.reading = reading
        self.shape: shapes.Shape | None = None
        self.template_fields = shapes.fields_of(column or "")
        self.taken: frozenset[str] = frozenset()  # the columns that are no context, since they have another use

    def read(self, row: Any, place: str, number: int) -> Split:
        content, columns = self._read(row, place, number)
        cells = row.values() if isinstance(row, dict) else ()
        if errors := [cell for cell in cells if isinstance(cell, ErrorCell)]:
            answers = [value for name, value in columns.items() if self.split or plain_name(name) in SCORED_AGAINST]
            if any(error in str([content, answers]) for error in errors):
                raise Dropped("its prompt or answer is an error of Excel's, such as #N/A")
            columns = {name: str(value) if isinstance(value, ErrorCell) else value for name, value in columns.items()}
        return content, columns

    def _read(self, row: Any, place: str, number: int) -> Split:
        if not isinstance(row, dict | Mapping):
            return self._split(cell_content(row), {})
        shape = self.shape or self._settle(row, origin(place, number))
        content, columns = shape.prompt(row), dict(row)
        columns.pop(shape.takes(row), None)
        if (found := context.context_columns(tuple(columns), self.taken)) is None:
            return self._split(content, columns)

        if not self.template_fields:  # a template says just what the model is to read
            context.refuse_media(row, found)
        for_template = context.template_columns(row, found)
        content, columns = self._split(content, columns | for_template)
        if not (self.template_fields or self.options.has_environment or shape.is_implicit):
            content = context.with_passages(content, row, self._shown(found.passages, content, shape))
            if self.split or (not self.column and plain_name(shape.column) in shapes.KEPT):
                context.refuse_unseen_choices(content, row, found)
        answers = columns if self.split else None
        return context.with_earlier_turns(content, row, found, answers), columns | for_template

    def _settle(self, row: Mapping[str, Any], where: str) -> shapes.Shape:
        self.shape = shapes.shape_of(row, self.column, where)
        self.reading.shape = self.shape.description
        of_answers = self.split.columns if self.split else ()
        self.taken = frozenset(map(plain_name, (*self.template_fields, *self.options.shown_columns, *of_answers)))
        return self.shape

    def _shown(self, passages: list[str], content: Observation, shape: shapes.Shape) -> list[str]:
        """Those of these columns that the model is to read."""
        if self.column:  # it is the whole prompt, though an instruction asks nothing without its input
            return [
                name for name in passages if (plain_name(self.column), plain_name(name)) == ("instruction", "input")
            ]
        # With a reward, a `prompt` or a conversation is whole, and the columns beside it are the reward's.
        is_whole = not isinstance(content, str) or plain_name(shape.column) in shapes.OURS
        return [] if is_whole and not self.split else passages

    def _split(self, content: Observation, columns: dict[str, Any]) -> Split:
        if self.split:
            return self.split.split(content, columns, bool(self.shape and self.shape.is_implicit))
        if isinstance(content, str):
            return content, columns
        prompt, answer = without_answer(content)
        if len(prompt) < len(content) and self._is_prefilled(content[-1], columns):
            return content, columns
        if answer is not None:
            columns.setdefault(ANSWER_COLUMN, answer)
            self.reading.changed[f"had the last answer moved to the column '{ANSWER_COLUMN}'"] += 1
        return prompt, columns

    def _is_prefilled(self, last: Message, columns: Mapping[str, Any]) -> bool:
        own = columns.get("chat_template_kwargs")
        own = own if isinstance(own, Mapping) else {}
        continues = own.get("continue_final_message", self.options.continues_final_message)
        return bool(continues) or word_of(last.get("prefix")) == "true"
