"""Finds what the first release read differently in a source, to explain why a run that it stored cannot resume."""

import codecs
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rlhf.chat.messages import REASONING_KEYS
from rlhf.data import context, marks, shapes, threads
from rlhf.data.cells import BadContent, ErrorCell, is_empty, word_of
from rlhf.data.conversations import CALL_ROLES, RESULT_ROLES, messages_in
from rlhf.data.labels import LABEL_NAMES, LABELS, REASONING_COLUMNS, SIDES, Labels
from rlhf.data.prompts import Prompts
from rlhf.data.row_reader import Dropped, ReadOptions, RowReader, message_layout
from rlhf.data.rows import Reading, Row
from rlhf.data.sources import is_list_of_sources, read_rows
from rlhf.data.tables import TOTALS
from rlhf.data.thumbs import DOWN, UP, thumb_columns
from rlhf.data.tool_use import without_padding
from rlhf.errors import UsageError
from rlhf.utils.columns import column_value, find_column, plain_name

FILE_NAMES = "the names of the files were taken for prompts"
IGNORED_MARKS = "what is marked as not to be trained was trained on"


def unseen_in(prompts: Prompts) -> list[str]:
    """The misreadings that do not change the rows' digest, so that comparing digests cannot reveal them."""
    causes = [
        f"the model was not shown the column '{name}'"
        for name, kind in (("tools", list), ("chat_template_kwargs", dict))
        if any(_has_objects(row.columns.get(name), kind) for row in prompts)
    ]
    if is_list_of_sources(list(prompts[:100].contents())):
        causes.append(FILE_NAMES)
    return causes


def _has_objects(value: Any, kind: Any) -> bool:
    return isinstance(value, kind) and bool(value) and (kind is dict or isinstance(value[0], dict))


def suspected_in(
    source: Any, column: str | None, options: ReadOptions, labels: Labels | None, is_held_out: bool
) -> list[str]:
    """The likely causes of a changed digest, or of rows that are now refused. `labels` is None for `rlhf train`."""
    if isinstance(source, Mapping):
        return [cause for subset in source.values() for cause in suspected_in(subset, column, options, labels, True)]
    if is_list_of_sources(source):
        return [FILE_NAMES]
    causes: list[str] = []
    if codecs.lookup(options.encoding).name.partition("-")[0] not in ("utf", "cp1252"):
        causes.append(f"text in {options.encoding} was read as Windows-1252")
    used_columns = (*shapes.fields_of(column or ""), *options.shown_columns, column, labels and labels.answer_column)
    taken = frozenset(map(plain_name, used_columns))
    reading = Reading(shapes.is_wanted(column), options.encoding)
    with suppress(UsageError):
        for rows in read_rows(source, "", reading, is_held_out):
            records = [row if isinstance(row, Mapping) else {"prompt": row} for _, row in rows.numbered]
            causes += _file_causes(records, column, labels)
            reader = RowReader(column, labels.demonstration if labels else None, options, reading)
            for row in records:
                for name in _unseen_columns(row, taken, reader):
                    causes.append(f"the model was not shown the column '{name}'")
                causes += _row_causes(row, options, labels)
                if rows.is_from_arrow and without_padding(row) != row:
                    causes.append("tool calls had the keys of other rows, as nulls")
    if reading.dropped[TOTALS]:
        causes.append("a table's row of totals was taken for a prompt")
    return list(dict.fromkeys(causes))


def _file_causes(rows: list[Row], column: str | None, labels: Labels | None) -> Iterator[str]:
    layout = message_layout(rows[0], column) if rows and not (labels and labels.answer_column) else None
    if layout and threads.confirm_message_columns(rows, layout):
        yield "each message of a conversation was taken for a prompt"
    if labels and plain_name(labels.answer) in LABEL_NAMES:
        yield f"the answers in '{labels.answer}' were taken for thumbs"
    elif labels:
        for name in thumb_columns(rows, LABEL_NAMES).clear:
            if plain_name(name) in LABELS[-1] or any(word_of(row.get(name)) not in UP + DOWN for row in rows):
                yield f"rows with no thumb up in '{name}' were trained on"


def _unseen_columns(row: Row, taken: frozenset[str], reader: RowReader) -> list[str]:
    """The columns that the first release ignored, and that now change what the model reads."""
    names = [name for kind in context.context_columns(tuple(row), taken) or () for name in kind]
    if column_value(row, "instruction") is not None and not reader.column:  # an instruction's input was shown
        names = [name for name in names if name != (find_column("input", row) or find_column("context", row))]
    names += [name for name in row if reader.splitter and plain_name(name) in REASONING_COLUMNS]
    names = [name for name in names if plain_name(name) not in taken]

    def as_read(row: Row) -> Any:
        try:
            content, columns = reader.read(row, "", 0)
        except (BadContent, Dropped, UsageError, RecursionError) as error:
            return error.args
        return content, columns if reader.splitter else [columns.get(key) for key in ("tools", "chat_template_kwargs")]

    return [name for name in names if not is_empty(row[name]) and as_read(row) != as_read({**row, name: None})]


def _row_causes(row: Row, options: ReadOptions, labels: Labels | None) -> Iterator[str]:
    if labels and (word_of(row.get("weight")) == "0" or row.keys() & marks.OF_A_ROW):
        yield IGNORED_MARKS
    for name, value in row.items():
        if isinstance(value, ErrorCell):
            yield "an error of Excel's was taken for text"
        elif isinstance(value, str) and messages_in(value):
            yield f"the conversations in '{name}' were read as plain text"
        elif isinstance(value, list) and value and isinstance(value[-1], Mapping):
            messages = [message for message in value if isinstance(message, Mapping)]
            yield from _conversation_causes(messages, plain_name(name) in SIDES, labels is not None)
            is_prefilled = options.continues_final_message or messages[-1].get("prefix")
            if is_prefilled and not labels and messages[-1].get("role") == "assistant":
                yield "the prefilled start of each answer was left out"


def _conversation_causes(messages: list[Row], is_side: bool, is_supervised: bool) -> Iterator[str]:
    for message in messages:
        role = str(message.get("role", message.get("from"))).lower()
        calls = message.get("tool_calls") or []
        is_usual = isinstance(calls, list) and all(isinstance(call, Mapping) and "function" in call for call in calls)
        if role in (*CALL_ROLES, *RESULT_ROLES) or message.get("function_call") or not is_usual:
            yield "tool calls and their results did not reach the chat template as such"
        if is_side and (calls or any(map(message.get, REASONING_KEYS))):
            yield "the answers lost their tool calls or reasoning"
        if is_supervised and message.get("weight") != 0:
            with suppress(BadContent):
                if not marks.is_skipped(message, 0):
                    continue
            yield IGNORED_MARKS
