"""Reads one row into its prompt, with all the context that the model must read, and its other columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from rlhf.config.data import UTF_8
from rlhf.data import context, shapes, threads
from rlhf.data.cells import ErrorCell, word_of
from rlhf.data.conversations import cell_content, without_answer
from rlhf.data.rows import Reading, Row, Rows, origin
from rlhf.episode import Message, Observation
from rlhf.utils.columns import plain_name

ANSWER_COLUMN = "reference"
SCORED_AGAINST = (ANSWER_COLUMN, "answer", "ground_truth", "label", "labels", "solution", "expected_answer")

Split = tuple[Observation, dict[str, Any]]  # a prompt, and its columns


class Splitter(NamedTuple):
    """Splits a supervised command's labels from the prompts of its rows."""

    # Takes a row's content, its other columns, and whether that content is only the common prefix of a pair.
    split: Callable[[Observation, dict[str, Any], bool], Split]
    # Filters or joins a file's rows. It takes the columns of a message if each row may be one, and `prompt_column`.
    select: Callable[[Rows, threads.MessageColumns | None, str | None, Reading], Rows]
    columns: tuple[str, ...]  # the label columns that the user has named


@dataclass(frozen=True)
class ReadOptions:
    """The settings that affect how rows are read."""

    encoding: str = UTF_8
    continues_final_message: bool = False  # unless a row's own chat_template_kwargs say otherwise
    shown_columns: tuple[str, ...] = ()  # a connector puts these into the prompt
    has_environment: bool = False  # an environment gets the columns, and may have to keep a passage from the model


class Dropped(Exception):
    """Raised to leave a row out. The text is the reason, under which the row is counted."""


def select_rows(rows: Rows, column: str | None, splitter: Splitter | None, reading: Reading) -> Rows:
    """Does what needs a whole file: joins rows into conversations, and drops the rows that a command leaves out."""
    numbered = iter(rows.numbered)
    head = list(islice(numbered, 1))
    rows = rows._replace(numbered=chain(head, numbered))
    layout = message_layout(head[0][1], column) if head else None
    if splitter:
        return splitter.select(rows, layout, column, reading)
    return threads.as_conversations(rows, layout, column, reading, threads.prompt_rows) if layout else rows


def message_layout(row: Any, column: str | None) -> threads.MessageColumns | None:
    """The columns of a message, if this row may be one. A row with a `prompt` or a `question` is more than that."""
    layout = threads.find_message_columns(row, column) if isinstance(row, Mapping) else None
    if layout is None or isinstance(row[layout.text], list) or shapes.fields_of(column or ""):
        return None
    others = (name for name in row if plain_name(name) not in (*threads.TEXT, "conversation"))
    return None if any(map(shapes.is_wanted(None), others)) else layout


class RowReader:
    """Reads the rows of one file. The first row decides where the prompt is."""

    def __init__(self, column: str | None, splitter: Splitter | None, options: ReadOptions, reading: Reading) -> None:
        self.column = column
        self.splitter = splitter
        self.options = options
        self.reading = reading
        self.shape: shapes.Shape | None = None
        self.template_fields = shapes.fields_of(column or "")
        self.taken: frozenset[str] = frozenset()  # the columns that are not context, since they have another use

    def read(self, row: Any, origin_format: str, number: int) -> Split:
        """Returns the row's prompt and its other columns. Raises `Dropped` or `BadContent`."""
        content, columns = self._read(row, origin_format, number)
        cells = row.values() if isinstance(row, dict) else ()
        if errors := [cell for cell in cells if isinstance(cell, ErrorCell)]:
            answers = [value for name, value in columns.items() if self.splitter or plain_name(name) in SCORED_AGAINST]
            if any(error in str([content, answers]) for error in errors):
                raise Dropped("its prompt or answer is an error of Excel's, such as #N/A")
            columns = {name: str(value) if isinstance(value, ErrorCell) else value for name, value in columns.items()}
        return content, columns

    def _read(self, row: Any, origin_format: str, number: int) -> Split:
        if not isinstance(row, dict | Mapping):  # `dict` comes first since that check is much faster
            return self._split(cell_content(row), {})
        shape = self.shape or self._detect_shape(row, origin(origin_format, number))
        content = shape.prompt(row)
        columns = dict(row)
        columns.pop(shape.consumed_column(row), None)
        context_columns = context.context_columns(tuple(columns), self.taken)
        if context_columns is None:
            return self._split(content, columns)

        if not self.template_fields:  # a template says exactly what the model is to read
            context.refuse_media(row, context_columns)
        for_template = context.template_columns(row, context_columns)
        content, columns = self._split(content, columns | for_template)
        if not (self.template_fields or self.options.has_environment or shape.is_implicit):
            passages = self._passages_to_show(context_columns.passages, content, shape)
            content = context.with_passages(content, row, passages)
            if self.splitter or (not self.column and plain_name(shape.column) in shapes.KEPT_AS_COLUMNS):
                context.refuse_unseen_choices(content, row, context_columns)
        answers = columns if self.splitter else None
        return context.with_earlier_turns(content, row, context_columns, answers), columns | for_template

    def _detect_shape(self, row: Row, where: str) -> shapes.Shape:
        self.shape = shapes.shape_of(row, self.column, where)
        self.reading.shape = self.shape.description
        label_columns = self.splitter.columns if self.splitter else ()
        self.taken = frozenset(map(plain_name, (*self.template_fields, *self.options.shown_columns, *label_columns)))
        return self.shape

    def _passages_to_show(self, passages: list[str], content: Observation, shape: shapes.Shape) -> list[str]:
        """The passage columns that the model must read."""
        if self.column:  # a named column is the whole prompt, except that an instruction needs its input
            is_instruction = plain_name(self.column) == "instruction"
            return [name for name in passages if is_instruction and plain_name(name) == "input"]
        # With a reward, a `prompt` or a conversation is whole, and the columns beside it are the reward's.
        is_whole = not isinstance(content, str) or plain_name(shape.column) in shapes.STANDARD_COLUMNS
        return [] if is_whole and not self.splitter else passages

    def _split(self, content: Observation, columns: dict[str, Any]) -> Split:
        """Splits off the labels. Without a splitter, a conversation's last answer becomes a column for the reward."""
        if self.splitter:
            return self.splitter.split(content, columns, bool(self.shape and self.shape.is_implicit))
        if isinstance(content, str):
            return content, columns
        prompt, answer = without_answer(content)
        if len(prompt) < len(content) and self._is_prefilled(content[-1], columns):
            return content, columns
        if answer is not None:
            columns.setdefault(ANSWER_COLUMN, answer)
            self.reading.changed[f"had the last answer moved to the column '{ANSWER_COLUMN}'"] += 1
        return prompt, columns

    def _is_prefilled(self, last: Message, columns: Row) -> bool:
        """Whether the last message is the start of an answer that the policy must continue."""
        template_options = columns.get("chat_template_kwargs")
        if not isinstance(template_options, Mapping):
            template_options = {}
        continues = template_options.get("continue_final_message", self.options.continues_final_message)
        return bool(continues) or word_of(last.get("prefix")) == "true"
