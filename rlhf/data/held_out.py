"""Splits prompts into a training set and a held-out set.

A hash of the prompt's text decides, so that the split still holds when the data grows or goes through several commands.
"""

import hashlib
import heapq
import json
import logging
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rlhf.data.prompts import Prompts, task_of
from rlhf.data.rows import Reading
from rlhf.episode import Observation, Prompt

log = logging.getLogger(__name__)

MAX_HELD_OUT = 256
LOWEST_TENTH = 2**64 // 10

HeldOut = Mapping[str, Prompts]  # the held-out sets by name. A single set has the name ""


def text_hash(content: Observation) -> int:
    """A 64-bit hash that ignores letter case, spacing and roles. Stored held-out sets depend on its values."""
    text = content if isinstance(content, str) else "\0".join(message["content"] for message in content)
    normalised = "".join(unicodedata.normalize("NFC", text.casefold()).split())
    return int.from_bytes(hashlib.sha256(normalised.encode(errors="replace")).digest()[:8])


def hashes(prompts: Prompts, by_columns: bool = False) -> Sequence[int]:
    """The hash of each row.

    `by_columns` includes the columns, since an environment may pose many tasks with one prompt.
    """
    return array("Q", map(_task_hash, prompts) if by_columns else map(text_hash, prompts.contents()))


def _task_hash(prompt: Prompt) -> int:
    columns = {name: value for name, value in sorted(prompt.columns.items(), key=str) if value is not None}
    return text_hash(f"{text_hash(prompt.content)} {json.dumps(columns, default=str)}")


def hold_out(prompts: Prompts, by_columns: bool = False, left_out: Iterable[int] = ()) -> tuple[Prompts, Prompts]:
    """Returns the training rows and the held-out rows. Copies of one prompt stay on one side.

    More data can only lower the highest hash that is held out, so what could be trained on once is never held out.
    `left_out` are the hashes of the source's other prompts, which this command cannot use and another may.
    """
    row_hashes = hashes(prompts, by_columns)
    distinct = set(row_hashes)
    if len(distinct) == 1:
        log.warning("There is only one distinct prompt, so none is held out: evaluation uses the training prompt.")
        return prompts, prompts
    lowest = heapq.nsmallest(MAX_HELD_OUT, distinct.union(left_out))
    held_hashes = distinct.intersection(value for value in lowest if value < LOWEST_TENTH) or {min(distinct)}
    if held_hashes == distinct:
        held_hashes.remove(max(held_hashes))
    training = prompts.select(row for row, value in enumerate(row_hashes) if value not in held_hashes)
    return training, prompts.select(row for row, value in enumerate(row_hashes) if value in held_hashes)


def unique_prompts(held_out: Prompts, by_columns: bool = False) -> Prompts:
    """Keeps the first row of each prompt. Some sets repeat every problem a hundred times, to lengthen their epochs."""
    return _first_rows(held_out, hashes(held_out, by_columns))


def unique_rows(held_out: Prompts) -> Prompts:
    """Keeps the first of the rows that have the same prompt and the same columns."""
    return _first_rows(held_out, map(task_of, held_out))


def _first_rows(prompts: Prompts, keys: Iterable[object]) -> Prompts:
    firsts: dict[object, int] = {}
    for row, key in enumerate(keys):
        firsts.setdefault(key, row)
    return prompts.select(firsts.values())


def overlap(trained: Iterable[int], held_out: HeldOut, by_columns: bool = False) -> list[Prompt]:
    """The held-out prompts whose hashes are among `trained`, whatever their letter case and spacing."""
    pairs = [pair for prompts in held_out.values() for pair in zip(hashes(prompts, by_columns), prompts, strict=True)]
    shared = {value for value, _ in pairs}.intersection(trained)
    return [prompt for value, prompt in pairs if value in shared]


def as_json_lines(held_out: HeldOut) -> Iterator[str]:
    """Writes each row as it was read, so that reading it back involves none of the rules for users' files."""
    for name, prompts in held_out.items():
        for row in prompts:
            yield json.dumps({"set": name, "prompt": row.content, "columns": row.columns}, default=str) + "\n"


def read_json_lines(path: Path) -> dict[str, Prompts]:
    """Reads what `as_json_lines` wrote. Raises a ValueError, KeyError or TypeError if the file is damaged."""
    sets: dict[str, Prompts] = {}
    origin_format = f"{path}, line {{}}"
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        row = json.loads(line)
        sets.setdefault(row["set"], Prompts(Reading())).add(row["prompt"], dict(row["columns"]), origin_format, number)
    return sets
