"""Several named training sets, from which a run draws prompts in proportion to their weights."""

import heapq
import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from rlhf.data import shapes
from rlhf.data.held_out import hashes, hold_out
from rlhf.data.prompts import Prompts, read_prompts
from rlhf.data.rows import Reading
from rlhf.data.sources import HELD_OUT_SPLITS, TRAINING_SPLITS
from rlhf.errors import UsageError

# Metrics begin with these words, and so would those of a set with such a name.
TAKEN_NAMES = ("reward", "kl", "length", "turns", "tools", "text", "policy", "judge", "by")
TAKEN_IN_TRAINING = ("eval", "time", "critic", "update", "sampler", "rollout")


class Mixture(Prompts):
    """The sets' rows in turn. Each has the columns of all."""

    def __init__(self, sets: Mapping[str, Prompts], weights: Mapping[str, float]) -> None:
        super().__init__(Reading())
        self._parts = dict(sets)  # as they were given
        self.weights = dict(weights)
        self._starts = [0, *accumulate(map(len, sets.values()))]
        self.reading.shape = "; ".join(dict.fromkeys(filter(None, (rows.reading.shape for rows in sets.values()))))
        for rows in sets.values():
            self.reading.sources += rows.reading.sources
            self.reading.dropped += rows.reading.dropped
            self.reading.changed += rows.reading.changed
            for row in rows:
                self.add(row.content, row.columns, row.origin, 0)

    @property
    def parts(self) -> Mapping[str, Prompts]:
        return self._parts

    def set_of(self, row: int) -> str:
        return list(self.parts)[bisect_right(self._starts, row) - 1]

    def interleaved(self, start: int, count: int) -> list[tuple[str, int]]:
        """A set's k-th row is due at (k + ½) / its share, so every batch has the shares to within a row or two."""
        names = list(self.parts)
        shares = self.shares()
        time = max(start - len(shares), 0)  # fewer than `start` rows are due before this
        taken = [max(math.ceil(time * share - 0.5), 0) for share in shares]
        due = [((taken[index] + 0.5) / share, index) for index, share in enumerate(shares)]
        heapq.heapify(due)
        draws = []
        for position in range(sum(taken), start + count):
            index = due[0][1]
            if position >= start:
                draws.append((names[index], taken[index]))
            taken[index] += 1
            heapq.heapreplace(due, ((taken[index] + 0.5) / shares[index], index))
        return draws

    def order(self, start: int, count: int, seed: int) -> list[int]:
        draws = self.interleaved(start, count)
        rows = {}
        for (name, part), first in zip(self.parts.items(), self._starts, strict=False):
            if own := [number for drawn, number in draws if drawn == name]:
                rows[name] = iter([first + row for row in part.order(own[0], len(own), seed)])
        return [next(rows[name]) for name, _ in draws]

    def chances(self) -> np.ndarray:
        sizes = np.diff(self._starts)
        return np.repeat(np.divide(self.shares(), sizes), sizes)

    def frequencies(self, rows: Sequence[int]) -> np.ndarray:
        sets = np.searchsorted(self._starts, rows, side="right") - 1
        return len(rows) * np.take(self.shares(), sets) / np.bincount(sets)[sets]

    def shares(self) -> list[float]:
        total = sum(self.weights.values())
        return [weight / total for weight in self.weights.values()]

    def digest(self) -> str:
        sets = (f"{name} {len(self.parts[name])} {weight:g}" for name, weight in self.weights.items())
        return " ".join([super().digest(), *sets])

    def hold_out(self, by_columns: bool) -> tuple["Mixture", dict[str, tuple[Prompts, Prompts]]]:
        """The rows to train on, and each set's own split. A prompt that one set holds out, none trains on."""
        views = (self[start:end] for start, end in zip(self._starts, self._starts[1:], strict=False))
        splits = {name: hold_out(view, by_columns) for name, view in zip(self.parts, views, strict=True)}
        held = {value for rest, own in splits.values() if own is not rest for value in hashes(own, by_columns)}
        kept = {
            name: rest.select(row for row, value in enumerate(hashes(rest, by_columns)) if value not in held) or rest
            for name, (rest, _) in splits.items()
        }
        return Mixture(kept, self.weights), splits


def read_sets(source: Any, column: str | None, setting: str, **options: Any) -> Prompts:
    """As `read_prompts`, but a mapping names several sets. Each is a source, or `{source, weight}`."""
    if not isinstance(source, Mapping):
        return read_prompts(source, column, setting, **options)
    # A DatasetDict would have its test split trained on, and a dict of columns its answers.
    has_columns = any(shapes.is_wanted(column)(str(name)) and isinstance(source[name], list) for name in source)
    if has_columns or source.keys() & {*TRAINING_SPLITS, *HELD_OUT_SPLITS}:
        raise UsageError(
            f"{setting} is a mapping with the keys {list(source)}. Give one split, or a list of rows. To mix several "
            "sets, give them other names."
        )
    check_set_names(source, setting, TAKEN_IN_TRAINING)
    entries = {name: _source_and_weight(f"{setting}.{name}", entry) for name, entry in source.items()}
    sets = {name: read_prompts(rows, column, f"{setting}.{name}", **options) for name, (rows, _) in entries.items()}
    return Mixture(sets, {name: weight for name, (_, weight) in entries.items()})


def _source_and_weight(name: str, entry: Any) -> tuple[Any, float]:
    if not isinstance(entry, Mapping):
        return entry, 1.0
    if "source" not in entry or entry.keys() - {"source", "weight"}:
        raise UsageError(f"{name} has the keys {list(entry)}. Give it a source, and perhaps a weight.")
    weight = entry.get("weight", 1.0)
    with suppress(TypeError, ValueError):  # YAML reads 1e-1 as text
        if not isinstance(weight, bool) and 0 < float(weight) < math.inf:
            return entry["source"], float(weight)
    raise UsageError(f"The weight of {name} is {weight!r:.40}. Give a number above 0.")


def check_set_names(names: Iterable[Any], setting: str, also_taken: tuple[str, ...] = ()) -> None:
    taken = ("prompt", *TAKEN_NAMES, *also_taken)
    for name in names or [""]:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,64}", name) or name in taken:
            raise UsageError(
                f"{setting} maps names to sets, and {name!r:.70} cannot be one. Use letters, digits, - and _, "
                f"and none of {', '.join(taken)}."
            )
