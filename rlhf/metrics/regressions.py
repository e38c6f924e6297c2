"""Two evaluations → each reward that is worse in the later one. A rising total can hide that. Keys have no `eval/`."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Line = Mapping[str, Any]

PART, WEIGHT = "reward/part/", "/weight"
INVALID = "reward/invalid"


class Fall(NamedTuple):
    keys: list[str]  # of its mean, and if that is over all the held-out sets, of those in which it fell too
    text: str


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}.3g}"


def without_prefix(line: Line) -> dict[str, Any]:
    """A line's `eval/` metrics."""
    return {key.removeprefix("eval/"): value for key, value in line.items() if key.startswith("eval/")}


def weights_in(line: Line) -> dict[str, float]:
    """By the name of each reward, if there are several."""
    stems = (key.removesuffix(WEIGHT) for key in line if key.startswith(PART) and key.endswith(WEIGHT))
    # A lone reward has no figure under its name, but may give one of its own that is called `weight`.
    return {stem.removeprefix(PART): line[stem + WEIGHT] for stem in stems if stem in line or f"{stem}/prompts" in line}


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
        found.append(Fall([INVALID], f"{share} held-out episodes have no valid reward, so no gain can be shown."))
    return found


def _falls_of(
    key: str, stem: str, name: str, is_penalty: bool, sets: list[str], before: Line, after: Line
) -> list[Fall]:
    found: dict[str, Fall] = {}
    for held_out in ["", *sets]:
        prefix = f"{held_out}/" if held_out else ""
        change = _change(prefix + key, prefix + stem, before, after)
        if change is None or (change.low <= 0 if is_penalty else change.high >= 0):
            continue
        what = f"{name}, whose weight is negative, rose" if is_penalty else f"{name} fell"
        where = f" on the set '{held_out}'" if held_out else ""
        found[held_out] = Fall([prefix + key], f"The {what} by {number(abs(change.size))}{where} ({change.evidence}).")
    if "" in found:
        return [Fall([fall.keys[0] for fall in found.values()], found[""].text)]
    return list(found.values())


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
    start, end = before.get(key), after.get(key)
    if start is None or end is None or (after.get("prompts") or math.inf) < 2:
        return None

    def reach(line: Line, side: str) -> float:
        """Scores that are all alike have no interval."""
        return 0 if (bound := line.get(key + side)) is None else abs(bound - line[key])

    if not any(reach(line, "_low") + reach(line, "_high") for line in (before, after)) and "prompts" not in after:
        return None  # an evaluator's bare mean
    size = end - start
    low = size - math.hypot(reach(after, "_low"), reach(before, "_high"))
    high = size + math.hypot(reach(after, "_high"), reach(before, "_low"))
    return _Change(size, low, high, f"from {number(start)} to {number(end)}")
