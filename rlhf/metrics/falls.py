"""Two evaluations → each reward that is worse in the later one. A rising total can hide that. Keys have no `eval/`."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Line = Mapping[str, Any]

PART, WEIGHT = "reward/part/", "/weight"
INVALID = "reward/invalid"


class Fall(NamedTuple):
    key: str  # of its mean
    text: str


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}.3g}"


def without_prefix(line: Line) -> dict[str, Any]:
    """A line's `eval/` metrics."""
    return {key.removeprefix("eval/"): value for key, value in line.items() if key.startswith("eval/")}


def weights_in(line: Line) -> dict[str, float]:
    """By the name of each reward, if there are several."""
    keys = (key for key in line if key.startswith(PART) and key.endswith(WEIGHT))
    return {key[len(PART) : -len(WEIGHT)]: line[key] for key in keys if line[key] is not None}


def sets_in(line: Line) -> list[str]:
    """The names of the held-out sets."""
    return [found[1] for key in line if (found := re.fullmatch(rf"([\w-]+)/{INVALID}", key))]


def is_mostly_invalid(line: Line) -> bool:
    """One that has a merit all the same has many rows to which no reward applies."""
    return line.get("reward/merit") is None and 2 * (line.get(INVALID) or 0) > (line.get("episodes") or math.inf)


def falls(before: Line, after: Line) -> list[Fall]:
    """Each reward's before the total's, and that over all the held-out sets before those in one set alone."""
    measures = [
        (PART + name, PART + name, f"reward '{name}'", weight < 0) for name, weight in weights_in(after).items()
    ]
    measures.append(("reward/mean", "reward", "held-out reward", False))
    sets = sets_in(after)
    found = [fall for measure in measures for fall in _falls_of(*measure, sets, before, after)]
    if is_mostly_invalid(after):
        share = f"{after[INVALID]:,.0f} of {after['episodes']:,.0f}"
        found.append(Fall(INVALID, f"{share} held-out episodes have no valid reward, so no gain can be shown."))
    return found


def _falls_of(
    key: str, stem: str, name: str, is_penalty: bool, sets: list[str], before: Line, after: Line
) -> Iterator[Fall]:
    for held_out in ["", *sets]:
        prefix = f"{held_out}/" if held_out else ""
        change = _change(prefix + key, prefix + stem, before, after)
        if change is None or (change.high >= 0 if not is_penalty else change.low <= 0):
            continue
        what = f"{name}, whose weight is negative, rose" if is_penalty else f"{name} fell"
        where = f" on the set '{held_out}'" if held_out else ""
        yield Fall(prefix + key, f"The {what} by {number(abs(change.size))}{where} ({change.evidence}).")
        if not held_out:
            return


class _Change(NamedTuple):
    size: float
    low: float
    high: float
    evidence: str


def _change(key: str, stem: str, before: Line, after: Line) -> _Change | None:
    gain, low, high = (after.get(f"{stem}/gain{end}") for end in ("", "_low", "_high"))
    if gain is None:
        return _unpaired_change(key, before, after)
    if low is not None and high is not None:
        return _Change(gain, low, high, f"95% interval {number(low, '+')} to {number(high, '+')}")
    # Either one prompt was compared, or all have changed by exactly as much.
    prompts = after.get(f"{stem}/prompts", after.get(f"{stem.removesuffix('reward')}prompts")) or 0
    return _Change(gain, gain, gain, f"on each of {prompts:,.0f} prompts") if prompts > 1 else None


def _unpaired_change(key: str, before: Line, after: Line) -> _Change | None:
    """From the two means and their intervals, for a run that has not kept each prompt's first score."""
    start, start_low, start_high = (before.get(key + end) for end in ("", "_low", "_high"))
    end, end_low, end_high = (after.get(key + end) for end in ("", "_low", "_high"))
    if start is None or start_low is None or start_high is None or end is None or end_low is None or end_high is None:
        return None
    size = end - start
    low = size - math.hypot(end - end_low, start_high - start)
    high = size + math.hypot(end_high - end, start - start_low)
    return _Change(size, low, high, f"from {number(start)} to {number(end)}")
