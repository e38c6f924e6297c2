"""What in a source the first release read otherwise than we do, to explain why a run that it stored cannot go on."""

import codecs
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rlhf.data import context, marks, shapes, threads
from rlhf.data.cells import BadContent, ErrorCell, is_empty, word_of
from rlhf.data.conversations import CALL_ROLES, REASONING, RESULT_ROLES, messages_in
from rlhf.data.labels import LABELS, REASONING_COLUMNS, SIDES, Labels
from rlhf.data.prompts import Prompts
from rlhf.data.row_reader import Dropped, ReadOptions, RowReader, message_layout
from rlhf.data.rows import Reading
from rlhf.data.sources import is_list_of_sources, read_rows
from rlhf.data.tables import TOTALS
from rlhf.data.thumbs import DOWN, UP, thumb_columns
from rlhf.data.tool_use import without_padding
from rlhf.errors import UsageError
from rlhf.utils.columns import column_value, find_column, plain_name

FILE_NAMES = "the names of the files were taken for prompts"
THUMBS = tuple(name for rank in LABELS for name in rank)


def unseen_in(prompts: Prompts) -> list[str]:
    """The misreadings that left the rows' digest as it is now."""
    causes = [
        f"the model was not shown the column '{name}'"
        for name, kind in (("tools", list), ("chat_template_kwargs", dict))
        if any(isinstance(value := row.columns.get(name), kind) and _has_objects(value) for row in prompts)
    ]
    return causes + [FILE_NAMES] * is_list_of_sources(list(prompts[:100].contents()))


def _has_objects(value: Any) -> bool:
    return bool(value) and (isinstance(value, dict) or isinstance(value[0], dict))


def suspected_in(
    source: Any, column: str | None, options: ReadOptions, labels: Labels | None, is_held_out: bool
) -> list[str]:
    """Likely causes, for when the digest has changed or the rows are now refused. `labels` unless it is for `train`."""
    if isinstance(source, Mapping):
        return [cause for own in source.values() for cause in suspected_in(own, column, options, labels, True)]
    if is_list_of_sources(source):
        return [FILE_NAMES]
    causes: dict[str, None] = {}
    if codecs.lookup(options.encoding).name.partition("-")[0] not in ("utf", "cp1252"):
        causes[f"text in {options.encoding} was read as Windows-1252"] = None
    taken = (*shapes.fields_of(column or ""), *options.shown_columns, column, labels and labels.answer_column)
    reading = Reading(shapes.is_wanted(column), options.encoding)
    with suppress(UsageError):
        for rows in read_rows(source, "", reading, is_held_out):
            records = [row if isinstance(row, Mapping) else {"prompt": row} for _, row in rows.numbered]
            causes |= dict.fromkeys(_of_a_file(records, column, labels))
            reader = RowReader(column, labels.demonstration if labels else None, options, reading)
            for row in records:
                unseen = _unseen_columns(row, frozenset(map(plain_name, taken)), reader)
                causes |= dict.fromkeys(f"the model was not shown the column '{name}'" for name in unseen)
                causes |= dict.fromkeys(_of_a_row(row, options, labels))
                if rows.is_from_arrow and without_padding(row) != row:
                    causes["tool calls had the keys of other rows, as nulls"] = None
    return [*causes, *["a table's row of totals was taken for a prompt"] * bool(reading.dropped[TOTALS])]


def _of_a_file(rows: list[Mapping[str, Any]], column: str | None, labels: Labels | None) -> Iterator[str]:
    layout = message_layout(rows[0], column) if rows and not (labels and labels.answer_column) else None
    if layout and threads.message_columns(rows, layout):
        yield "each message of a conversation was taken for a prompt"
    if labels and plain_name(labels.answer) in THUMBS:
        yield f"the answers in '{labels.answer}' were taken for thumbs"
    elif labels:
        for name in thumb_columns(rows, THUMBS).clear:
            if plain_name(name) in LABELS[-1] or any(word_of(row.get(name)) not in UP + DOWN for row in rows):
                yield f"rows with no thumb up in '{name}' were trained on"


def _unseen_columns(row: Mapping[str, Any], taken: frozenset[str], reader: RowReader) -> list[str]:
    """Those without which the model would read something else now."""
    names = [name for kind in context.context_columns(tuple(row), taken) or () for name in kind]
    if column_value(row, "instruction") is not None and not reader.column:  # its input was shown
        names = [name for name in names if name != (find_column("input", row) or find_column("context", row))]
    names += [name for name in row if reader.split and plain_name(name) in REASONING_COLUMNS]
    names = [name for name in names if plain_name(name) not in taken]

    def as_read(row: Mapping[str, Any]) -> Any:
        try:
            content, columns = reader.read(row, "", 0)
        except (BadContent, Dropped, UsageError, RecursionError) as fault:
            return fault.args
        return content, columns if reader.split else [columns.get(key) for key in ("tools", "chat_template_kwargs")]

    return [name for name in names if not is_empty(row[name]) and as_read(row) != as_read({**row, name: None})]


def _of_a_row(row: Mapping[str, Any], options: ReadOptions, labels: Labels | None) -> Iterator[str]:
    if labels and (word_of(row.get("weight")) == "0" or row.keys() & marks.OF_A_ROW):
        yield "what is marked as not to be trained was trained on"
    for name, value in row.items():
        if isinstance(value, ErrorCell):
            yield "an error of Excel's was taken for text"
        elif isinstance(value, str) and messages_in(value):
            yield f"the conversations in '{name}' were read as plain text"
        elif isinstance(value, list) and value and isinstance(value[-1], Mapping):
            messages = [message for message in value if isinstance(message, Mapping)]
            yield from _of_a_conversation(messages, plain_name(name) in SIDES, labels is not None)
            is_prefilled = options.continues_final_message or messages[-1].get("prefix")
            if is_prefilled and not labels and messages[-1].get("role") == "assistant":
                yield "the prefilled start of each answer was left out"


def _of_a_conversation(messages: list[Mapping[str, Any]], is_side: bool, is_supervised: bool) -> Iterator[str]:
    for message in messages:
        role, calls = str(message.get("role", message.get("from"))).lower(), message.get("tool_calls") or []
        is_usual = isinstance(calls, list) and all(isinstance(call, Mapping) and "function" in call for call in calls)
        if role in (*CALL_ROLES, *RESULT_ROLES) or message.get("function_call") or not is_usual:
            yield "tool calls and their results did not reach the chat template as such"
        if is_side and (calls or any(map(message.get, REASONING))):
            yield "the answers lost their tool calls or reasoning"
        if is_supervised and message.get("weight") != 0:
            with suppress(BadContent):
                if not marks.is_skipped(message, 0):
                    continue
            yield "what is marked as not to be trained was trained on"
