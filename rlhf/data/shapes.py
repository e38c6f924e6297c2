"""Where in a row the prompt is. The first row settles that for all."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import eq
from string import Formatter
from typing import Any

from rlhf.data.cells import BadContent
from rlhf.data.conversations import cell_content, text_of
from rlhf.episode import Observation
from rlhf.errors import UsageError, suggestion
from rlhf.utils.columns import column_value, find_column, plain_name

OURS = ("prompt", "messages")  # one file may mix these
# The first rank that a row has gives its prompt. Two of one rank would be a guess.
RANKS = (
    ("prompts", "conversations", "conversation", "instruction", "question", "problem", "query"),
    ("chosen",),
    ("input", "text", "sentence"),
)

CONVERSATIONS = ("messages", "conversations", "conversation")
KEPT = ("question", "problem", "query")  # as columns too, since a reward may ask for them by name

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Shape:
    description: str
    prompt: Callable[[Row], Observation]
    takes: Callable[[Row], str | None] = lambda _: None  # the column that the prompt uses up
    column: str = ""  # the one that holds the prompt, if one does
    is_implicit: bool = False  # the prompt is what the two sides of a pair begin with


def fields_of(template: str) -> list[str]:
    """Empty unless it is a template of plain names."""
    try:
        names = [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError:
        return []
    return names if all(name and not name.isdigit() and not set(name) & set(".[") for name in names) else []


def is_wanted(column: str | None) -> Callable[[str], bool]:
    """Whether a name is one that can hold the prompt."""
    names = [column, *fields_of(column)] if column else [name for rank in (OURS, *RANKS) for name in rank]
    wanted = set(map(plain_name, names))
    return lambda name: plain_name(name) in wanted


def shape_of(row: Row, column: str | None, origin: str) -> Shape:
    def key(name: str) -> str | None:
        return find_column(name, row)

    def absent(name: str) -> UsageError:
        return UsageError(
            f"{origin}: there is no field '{name}', only {list(row)!r:.300}.{suggestion(name, map(str, row))} "
            "Add it, or set prompt_column to the field that holds the prompt."
        )

    if column and (found := key(column)):
        return _column([found], used_up=True)
    if column:
        if lacking := [name for name in fields_of(column) or [column] if not key(name)]:
            raise absent(lacking[0])
        return _template(column, {name: key(name) or name for name in fields_of(column)})
    if any(map(key, OURS)):
        return _column([key(name) or name for name in OURS], used_up=True)
    for rank in RANKS:
        present = {name: found for name in rank if (found := key(name))}
        if len(present) > 1:
            raise UsageError(f"{origin}: any of {list(present.values())} could be the prompt. Set prompt_column.")
        for name, found in present.items():
            if name == "instruction":
                return _instruction(found, key("input") or key("context"))
            if name == "chosen" and key("input"):
                return _column([key("input") or "input"], used_up=True)
            if name == "chosen":
                return _pair(found, key("rejected") or "rejected")
            return _column([found], used_up=name not in KEPT or not isinstance(row[found], str))
    raise absent("prompt")


def _field(row: Row, name: str, read: Callable[[Any], Any] = cell_content) -> Any:
    if name not in row:
        raise BadContent("", f"there is no field '{name}', only {list(row)!r:.300}. Add it, or set prompt_column.")
    try:
        return read(row[name])
    except BadContent as fault:
        raise BadContent(f", field '{name}'{fault.args[0]}", fault.args[1]) from None


def _column(names: list[str], used_up: bool) -> Shape:
    def present(row: Row) -> str:
        return names[0] if names[0] in row or names[-1] not in row else names[-1]

    readers = {name: partial(cell_content, is_conversation=plain_name(name) in CONVERSATIONS) for name in names}

    def prompt(row: Row) -> Observation:
        return _field(row, name := present(row), readers[name])

    description = "the column " + " or ".join(f"'{name}'" for name in names)
    return Shape(description, prompt, present if used_up else lambda _: None, names[0])


def _template(template: str, keys: Mapping[str, str]) -> Shape:
    def filled(value: Any) -> Any:
        return text_of(value) if value is None else value

    def prompt(row: Row) -> str:
        try:
            return text_of(template.format_map({name: _field(row, key, filled) for name, key in keys.items()}))
        except (ValueError, TypeError) as error:
            raise BadContent("", f"the template cannot be filled in ({error}). Mend prompt_column.") from None

    return Shape(f"a template over {list(keys.values())}", prompt)


def _instruction(name: str, input_name: str | None) -> Shape:
    """Alpaca's, Dolly's and self-instruct's. Without its input, "Translate this" asks nothing."""

    def prompt(row: Row) -> str:
        instances = column_value(row, "instances")
        first = instances[0] if isinstance(instances, list) and instances and isinstance(instances[0], dict) else {}
        given = row.get(input_name or "input")
        given = (None if isinstance(given, float) and math.isnan(given) else given) or first.get("input") or ""
        given = text_of(given, f", field '{input_name or 'input'}'", may_be_empty=True)
        return _field(row, name, text_of) + (f"\n\n{given}" if given.strip() else "")

    return Shape(f"the column '{name}', followed by any input", prompt, column=name)


def _pair(chosen: str, rejected: str) -> Shape:
    def prompt(row: Row) -> Observation:
        sides = _field(row, chosen), _field(row, rejected)
        shared = sides[0][: sum(takewhile(bool, map(eq, *sides)))]
        if isinstance(shared, str):  # the answers may begin alike, in the middle of a word
            words = re.split(r"(\s+)", shared)
            shared = (
                "".join(words[:-2]) if len(words) > 1 or shared.isascii() else shared
            )  # some scripts have no spaces
        if not shared:
            raise BadContent("", f"'{chosen}' and '{rejected}' do not begin with one prompt. Add the field 'prompt'.")
        return shared

    return Shape(f"what '{chosen}' and '{rejected}' begin with", prompt, is_implicit=True)
