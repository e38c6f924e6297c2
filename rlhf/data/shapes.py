"""Finds where in a row the prompt is. A file's first row decides that for all of its rows."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import eq
from string import Formatter
from typing import Any

from rlhf.data.cells import BadContent, read_field
from rlhf.data.conversations import cell_content, text_of
from rlhf.data.rows import NoPromptColumn, Row
from rlhf.episode import Observation
from rlhf.errors import UsageError, suggestion
from rlhf.utils.columns import column_value, find_column, plain_name

STANDARD_COLUMNS = ("prompt", "messages")  # one file may mix these
# Other names in tiers, best first. The first tier that a row has is used, and two names of one tier are ambiguous.
TIERS = (
    ("prompts", "conversations", "conversation", "instruction", "question", "problem", "query"),
    ("chosen",),
    ("input", "text", "sentence"),
)

CONVERSATIONS = ("messages", "conversations", "conversation")
KEPT_AS_COLUMNS = ("question", "problem", "query")  # these stay columns too, since a reward may ask for them by name


@dataclass(frozen=True)
class Shape:
    """How to get the prompt from a row."""

    description: str
    prompt: Callable[[Row], Observation]
    consumed_column: Callable[[Row], str | None] = lambda _: None  # the column to remove from the row
    column: str = ""  # the column that holds the prompt, if a single one does
    is_implicit: bool = False  # the prompt is the common prefix of `chosen` and `rejected`


def fields_of(template: str) -> list[str]:
    """The names in a template such as "{title}: {text}". Empty unless all of them are plain names."""
    try:
        names = [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError:
        return []
    return names if all(name and not name.isdigit() and not set(name) & set(".[") for name in names) else []


def is_wanted(column: str | None) -> Callable[[str], bool]:
    """Returns a test of whether a column's name is one that can hold the prompt."""
    names = [column, *fields_of(column)] if column else [name for tier in (STANDARD_COLUMNS, *TIERS) for name in tier]
    wanted = set(map(plain_name, names))
    return lambda name: plain_name(name) in wanted


def shape_of(row: Row, column: str | None, origin: str) -> Shape:
    """Detects the shape from a first row. `column` is the setting `prompt_column`: a name or a template."""
    find = partial(find_column, columns=row)

    def missing(name: str) -> UsageError:
        return NoPromptColumn(
            f"{origin}: there is no field '{name}', only {list(row)!r:.300}.{suggestion(name, map(str, row))} "
            "Add it, or set prompt_column to the field that holds the prompt."
        )

    if column:
        if header := find(column):
            return _column_shape([header], is_consumed=True)
        for name in fields_of(column) or [column]:
            if not find(name):
                raise missing(name)
        return _template_shape(column, {name: find(name) or name for name in fields_of(column)})
    if any(map(find, STANDARD_COLUMNS)):
        return _column_shape([find(name) or name for name in STANDARD_COLUMNS], is_consumed=True)
    for tier in TIERS:
        present = {name: header for name in tier if (header := find(name))}
        if len(present) > 1:
            raise UsageError(f"{origin}: any of {list(present.values())} could be the prompt. Set prompt_column.")
        for name, header in present.items():
            if name == "instruction":
                return _instruction_shape(header, find("input") or find("context") or "input")
            if name == "chosen" and (input_column := find("input")):
                return _column_shape([input_column], is_consumed=True)
            if name == "chosen":
                return _pair_shape(header, find("rejected") or "rejected")
            return _column_shape([header], is_consumed=name not in KEPT_AS_COLUMNS or not isinstance(row[header], str))
    raise missing("prompt")


def _field(row: Row, name: str, read: Callable[[Any], Any] = cell_content) -> Any:
    if name not in row:
        raise BadContent("", f"there is no field '{name}', only {list(row)!r:.300}. Add it, or set prompt_column.")
    return read_field(name, read, row[name])


def _column_shape(names: list[str], is_consumed: bool) -> Shape:
    """The prompt is in one column. If there are two `names`, each row may have either."""

    def present(row: Row) -> str:
        return names[0] if names[0] in row or names[-1] not in row else names[-1]

    readers = {name: partial(cell_content, is_conversation=plain_name(name) in CONVERSATIONS) for name in names}

    def prompt(row: Row) -> Observation:
        name = present(row)
        return _field(row, name, readers[name])

    description = "the column " + " or ".join(f"'{name}'" for name in names)
    return Shape(description, prompt, present if is_consumed else lambda _: None, names[0])


def _template_shape(template: str, keys: Mapping[str, str]) -> Shape:
    def filled(value: Any) -> Any:
        return text_of(value) if value is None else value  # `text_of` refuses None, which would read "None"

    def prompt(row: Row) -> str:
        try:
            return text_of(template.format_map({name: _field(row, key, filled) for name, key in keys.items()}))
        except (ValueError, TypeError) as error:
            raise BadContent("", f"the template cannot be filled in ({error}). Fix prompt_column.") from None

    return Shape(f"a template over {list(keys.values())}", prompt)


def _instruction_shape(name: str, input_name: str) -> Shape:
    """An instruction and its input, as in Alpaca, Dolly and self-instruct. "Translate this" alone asks nothing."""

    def prompt(row: Row) -> str:
        instances = column_value(row, "instances")
        first = instances[0] if isinstance(instances, list) and instances and isinstance(instances[0], dict) else {}
        text = row.get(input_name)
        if not text or (isinstance(text, float) and math.isnan(text)):
            text = first.get("input") or ""
        text = text_of(text, f", field '{input_name}'", may_be_empty=True)
        return _field(row, name, text_of) + (f"\n\n{text}" if text.strip() else "")

    return Shape(f"the column '{name}', followed by any input", prompt, column=name)


def _pair_shape(chosen: str, rejected: str) -> Shape:
    """The prompt is the common prefix of the chosen and the rejected text or conversation."""

    def prompt(row: Row) -> Observation:
        sides = _field(row, chosen), _field(row, rejected)
        shared_length = sum(takewhile(bool, map(eq, *sides)))
        shared = sides[0][:shared_length]
        if isinstance(shared, str):
            # The answers may begin alike, so the last partial word is theirs. Some scripts have no spaces to cut at.
            words = re.split(r"(\s+)", shared)
            if len(words) > 1 or shared.isascii():
                shared = "".join(words[:-2])
        if not shared:
            raise BadContent("", f"'{chosen}' and '{rejected}' do not begin with one prompt. Add the field 'prompt'.")
        return shared

    return Shape(f"what '{chosen}' and '{rejected}' begin with", prompt, is_implicit=True)
