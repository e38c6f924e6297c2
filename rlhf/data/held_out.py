"""Which prompts are held out. A prompt's own text decides, so that data may grow, and go through several commands."""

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

MOST_HELD_OUT = 256
LOWEST_TENTH = 2**64 // 10

HeldOut = Mapping[str, Prompts]  # by name, which is empty for a lone set


def text_hash(content: Observation) -> int:
    """Below 2⁶⁴. It ignores letter case and spacing, and a lone message is its text. Held-out sets depend on it."""
    text = content if isinstance(content, str) else "\0".join(message["content"] for message in content)
    plain = "".join(unicodedata.normalize("NFC", text.casefold()).split())
    return int.from_bytes(hashlib.sha256(plain.encode(errors="replace")).digest()[:8])


def hashes(prompts: Prompts, by_columns: bool = False) -> Sequence[int]:
    """With an environment, rows are copies only `by_columns`: one prompt may go with many secrets."""
    return array("Q", map(_task_hash, prompts) if by_columns else map(text_hash, prompts.contents()))


def _task_hash(prompt: Prompt) -> int:
    columns = {name: value for name, value in sorted(prompt.columns.items(), key=str) if value is not None}
    return text_hash(f"{text_hash(prompt.content)} {json.dumps(columns, default=str)}")


def hold_out(prompts: Prompts, by_columns: bool = False, left_out: Iterable[int] = ()) -> tuple[Prompts, Prompts]:
    """Training and held-out rows. Copies of one prompt stay on one side.

    More data can only lower the highest hash that is held out, so what could be trained on once is never held out.
    `left_out` are the hashes of the source's other prompts, which this command cannot use and another may.
    """
    of_rows = hashes(prompts, by_columns)
    distinct = set(of_rows)
    if len(distinct) == 1:
        log.warning("There is only one distinct prompt, so none is held out: evaluation uses the training prompt.")
        return prompts, prompts
    lowest = heapq.nsmallest(MOST_HELD_OUT, distinct.union(left_out))
    held = distinct.intersection(value for value in lowest if value < LOWEST_TENTH) or {min(distinct)}
    if held == distinct:
        held.remove(max(held))
    training = prompts.only(row for row, value in enumerate(of_rows) if value not in held)
    return training, prompts.only(row for row, value in enumerate(of_rows) if value in held)


def each_once(held_out: Prompts, by_columns: bool = False) -> Prompts:
    """The first row of each prompt. Some sets repeat every problem a hundred times, to make their epochs long."""
    return _first_rows(held_out, hashes(held_out, by_columns))


def without_equal_rows(held_out: Prompts) -> Prompts:
    return _first_rows(held_out, map(task_of, held_out))


def _first_rows(prompts: Prompts, keys: Iterable[object]) -> Prompts:
    firsts: dict[object, int] = {}
    for row, key in enumerate(keys):
        firsts.setdefault(key, row)
    return prompts.only(firsts.values())


def overlap(training: Prompts, held_out: HeldOut, by_columns: bool = False) -> list[Prompt]:
    """The held-out prompts that are also trained on, whatever their letter case and spacing."""
    pairs = [pair for own in held_out.values() for pair in zip(hashes(own, by_columns), own, strict=True)]
    shared = {value for value, _ in pairs}.intersection(hashes(training, by_columns))
    return [prompt for value, prompt in pairs if value in shared]


def as_json_lines(held_out: HeldOut) -> Iterator[str]:
    """Each row as it was read, so that reading it back involves none of the rules for users' files."""
    for name, prompts in held_out.items():
        for row in prompts:
            yield json.dumps({"set": name, "prompt": row.content, "columns": row.columns}, default=str) + "\n"


def read_json_lines(path: Path) -> dict[str, Prompts]:
    """Raises a ValueError, KeyError or TypeError if the file is damaged."""
    sets: dict[str, Prompts] = {}
    place = f"{path}, line {{}}"
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        row = json.loads(line)
        sets.setdefault(row["set"], Prompts(Reading())).add(row["prompt"], dict(row["columns"]), place, number)
    return sets
