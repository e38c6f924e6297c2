"""This finds each reward that got worse between two evaluations, which a rising total can hide.

Keys here have no `eval/` prefix.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Line = Mapping[str, Any]

PART = "reward/part/"
WEIGHT = "/weight"
INVALID = "reward/invalid"


class Regression(NamedTuple):
    keys: list[str]  # the metrics that fell: the mean and, if that spans all held-out sets, each set's that fell too
    text: str


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}.3g}"


def formatted(value: float, form: str) -> str:
    """`form` is '%' for a percentage, '+' for a signed number, or empty."""
    return f"{value:.0%}" if form == "%" else number(value, form)


def interval_text(line: Line, key: str, form: str = "") -> str:
    low = line.get(f"{key}_low")
    high = line.get(f"{key}_high")
    if low is None or high is None:
        return ""
    return f"95% interval {formatted(low, form)} to {formatted(high, form)}"


def weighted_name(name: str, weight: float) -> str:
    return name if weight == 1 else f"{name} (weight {weight:g})"


def without_prefix(line: Line) -> dict[str, Any]:
    """A line's `eval/` metrics, with that prefix removed."""
    return {key.removeprefix("eval/"): value for key, value in line.items() if key.startswith("eval/")}


def weights_in(line: Line) -> dict[str, float]:
    """Each reward's weight by its name. It is empty for a run with a single reward."""
    stems = (key.removesuffix(WEIGHT) for key in line if key.startswith(PART) and key.endswith(WEIGHT))
    # A lone reward has no metric under its name, but may give one of its own that is called `weight`.
    return {stem.removeprefix(PART): line[stem + WEIGHT] for stem in stems if stem in line or f"{stem}/prompts" in line}


def sets_in(line: Line) -> list[str]:
    """The names of the held-out sets."""
    return [match[1] for key in line if (match := re.fullmatch(rf"([\w-]+)/{INVALID}", key))]


def is_mostly_invalid(line: Line) -> bool:
    """Whether most episodes have no valid reward. With a `reward/merit`, they are rows to which no reward applies."""
    return line.get("reward/merit") is None and 2 * (line.get(INVALID) or 0) > (line.get("episodes") or math.inf)


def regressions(before: Line, after: Line) -> list[Regression]:
    """The rewards that got worse. Each single reward comes before the total."""
    regressions = []
    for name, weight in weights_in(after).items():
        regressions += _falls_of(PART + name, PART + name, f"reward '{name}'", weight < 0, before, after)
    regressions += _falls_of("reward/mean", "reward", "held-out reward", False, before, after)
    if is_mostly_invalid(after):
        share = f"{after[INVALID]:,.0f} of {after['episodes']:,.0f}"
        regressions.append(
            Regression([INVALID], f"{share} held-out episodes have no valid reward, so no gain can be shown.")
        )
    return regressions


def _falls_of(key: str, stem: str, name: str, is_penalty: bool, before: Line, after: Line) -> list[Regression]:
    """One fall over all the held-out sets or, if there is none, one for each set in which the reward fell."""
    by_set: dict[str, Regression] = {}
    for held_out in ["", *sets_in(after)]:
        prefix = f"{held_out}/" if held_out else ""
        change = change_of(prefix + key, prefix + stem, before, after)
        if change is None or (change.low <= 0 if is_penalty else change.high >= 0):
            continue
        what = f"{name}, whose weight is negative, rose" if is_penalty else f"{name} fell"
        where = f" on the set '{held_out}'" if held_out else ""
        by_set[held_out] = Regression(
            [prefix + key], f"The {what} by {number(abs(change.size))}{where} ({change.evidence})."
        )
    if "" in by_set:
        return [Regression([fall.keys[0] for fall in by_set.values()], by_set[""].text)]
    return list(by_set.values())


class Change(NamedTuple):
    size: float
    low: float
    high: float
    evidence: str


def change_of(key: str, stem: str, before: Line, after: Line) -> Change | None:
    gain, low, high = (after.get(f"{stem}/gain{end}") for end in ("", "_low", "_high"))
    if gain is None:
        return _unpaired_change(key, before, after)
    if low is not None and high is not None:
        return Change(gain, low, high, interval_text(after, f"{stem}/gain", "+"))
    # Either one prompt was compared, or all have changed by exactly as much.
    prompts = after.get(f"{stem}/prompts", after.get(f"{stem.removesuffix('reward')}prompts")) or 0
    return Change(gain, gain, gain, f"on each of {prompts:,.0f} prompts") if prompts > 1 else None


def _unpaired_change(key: str, before: Line, after: Line) -> Change | None:
    """The change from the two means and their intervals, for a run that has not stored each prompt's first score."""
    start = before.get(key)
    end = after.get(key)
    if start is None or end is None or (after.get("prompts") or math.inf) < 2:
        return None

    def margin(line: Line, side: str) -> float:
        """The distance from the mean to one end of its interval. Scores that are all equal have no interval."""
        bound = line.get(key + side)
        return 0 if bound is None else abs(bound - line[key])

    if not any(margin(line, "_low") + margin(line, "_high") for line in (before, after)) and "prompts" not in after:
        return None  # an evaluator gave a mean alone, which shows no spread
    size = end - start
    low = size - math.hypot(margin(after, "_low"), margin(before, "_high"))
    high = size + math.hypot(margin(after, "_high"), margin(before, "_low"))
    return Change(size, low, high, f"from {number(start)} to {number(end)}")
