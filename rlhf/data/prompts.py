"""Rows of any source → checked prompts."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf.data.files import read_json_lines
from rlhf.episode import Observation, Prompt
from rlhf.errors import UsageError
from rlhf.seeding import Stream, generator

log = logging.getLogger(__name__)

PROMPT_COLUMNS = ("prompt", "messages")
MOST_HELD_OUT = 256


def read_prompts(source: Any, column: str | None = None, setting: str = "prompts") -> list[Prompt]:
    """Every prompt has every column, with None where its row had no such field."""
    prompts = [_prompt(row, column, origin) for origin, row in _rows(source, setting)]
    if not prompts:
        where = f"'{source}'" if isinstance(source, str) else setting
        raise UsageError(f"{where} has no rows. Give at least one prompt.")
    absent = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    return [replace(prompt, columns={**absent, **prompt.columns}) for prompt in prompts]


def _rows(source: Any, setting: str) -> Iterator[tuple[str, Any]]:
    if isinstance(source, str | os.PathLike):
        return read_json_lines(Path(source))
    if isinstance(source, Mapping):
        raise UsageError(f"{setting} is a mapping with the keys {list(source)}. Give one split, or a list of rows.")
    if not isinstance(source, Sequence) and not (hasattr(source, "features") and hasattr(source, "__len__")):
        raise UsageError(
            f"{setting} is of type {type(source).__name__}. Give a JSON Lines file, a list or a datasets.Dataset."
        )
    rows = source if isinstance(source, Sequence) else source.with_format(None)
    return ((f"{setting}[{index}]", row) for index, row in enumerate(rows))


def _prompt(row: Any, column: str | None, origin: str) -> Prompt:
    if isinstance(row, Prompt):
        return row
    if not isinstance(row, Mapping):
        return Prompt(checked_content(row, origin), {}, origin)
    wanted = (column,) if column else PROMPT_COLUMNS
    name = next((name for name in wanted if name in row), None)
    if name is None:
        raise UsageError(
            f"{origin}: there is no field '{wanted[0]}', only {list(row)}. "
            "Add it, or set prompt_column to the field that holds the prompt."
        )
    others = {key: value for key, value in row.items() if key != name}
    return Prompt(checked_content(row[name], f"{origin}, field '{name}'"), others, origin)


def checked_content(value: Any, where: str) -> Observation:
    if not isinstance(value, list):
        return _text(value, where)
    for number, message in enumerate(value, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise UsageError(f"{where}: item {number} is not a message. Each needs a 'role' and a 'content'.")
        _text(message.get("content"), f"{where}, content of message {number}", may_be_empty=number < len(value))
    if not value:
        raise UsageError(f"{where}: the conversation is empty. Fill it in, or remove the row.")
    if value[-1]["role"] == "assistant":
        raise UsageError(f"{where}: the conversation ends with the assistant's answer. Remove that last message.")
    return [dict(message) for message in value]


def _text(value: Any, where: str, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{where}: expected text, found {value!r:.60}. Make it a string, or remove the row.")
    if not value.strip() and not may_be_empty:
        raise UsageError(f"{where}: the prompt is empty. Fill it in, or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{where}: the text holds half of a surrogate pair. Mend it, or remove the row.") from None
    return value


def hold_out(prompts: Sequence[Prompt], seed: int) -> tuple[list[Prompt], list[Prompt]]:
    """Training and held-out prompts. Copies of one prompt stay on one side."""
    keys = [json.dumps(prompt.content, default=str) for prompt in prompts]
    distinct = list(dict.fromkeys(keys))
    if len(distinct) == 1:
        log.warning("There is only one distinct prompt, so none is held out: evaluation uses the training prompt.")
        return list(prompts), list(prompts)
    count = min(max(len(distinct) // 10, 1), MOST_HELD_OUT)
    held = {distinct[index] for index in generator(seed, Stream.HOLD_OUT).permutation(len(distinct))[:count]}
    pairs = list(zip(keys, prompts, strict=True))
    return [prompt for key, prompt in pairs if key not in held], [prompt for key, prompt in pairs if key in held]


def overlap(training: Iterable[Prompt], held_out: Iterable[Prompt]) -> list[Prompt]:
    """The held-out prompts that are also trained on, whatever their letter case and spacing."""

    def words(prompt: Prompt) -> tuple[str, ...]:
        texts = [prompt.content] if isinstance(prompt.content, str) else [m["content"] for m in prompt.content]
        return tuple(" ".join(text.casefold().split()) for text in texts)

    trained_on = set(map(words, training))
    return [prompt for prompt in held_out if words(prompt) in trained_on]


def prompt_order(size: int, start: int, count: int, seed: int) -> list[int]:
    """`count` row numbers from place `start` of an endless stream that shuffles the data set once for each pass."""
    passes = range(start // size, (start + count - 1) // size + 1)
    shuffled = {number: generator(seed, Stream.PROMPT_ORDER, number).permutation(size) for number in passes}
    return [int(shuffled[place // size][place % size]) for place in range(start, start + count)]


def as_json_lines(prompts: Iterable[Prompt], column: str | None) -> Iterator[str]:
    """The lines of a file that reads back as these prompts. A value that JSON lacks is written as text."""
    for prompt in prompts:
        yield json.dumps({column or PROMPT_COLUMNS[0]: prompt.content, **prompt.columns}, default=str) + "\n"
