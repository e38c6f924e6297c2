"""This says in words when a gain in reward may be no more than a change in length or truncation.

Keys here have no `eval/` prefix.
"""

from typing import NamedTuple

from rlhf.metrics.regressions import Line, interval_text, number

AT_EQUAL_LENGTH = "reward/gain_at_equal_length"
OVERLAP = "reward/length_overlap"
MIN_OVERLAP = 0.05  # with less, equal length is outside the data, and the curve may do anything on the way there
# These are shares of the plain gain.
LEAST_LEFT = 0.1  # a curve that fits a reward for length imperfectly leaves a little
NEGLIGIBLE = 0.25
MOST = 0.5

MEANING = (
    "That is fine if the reward is meant to be about length or stopping, or if right answers differ in length from "
    "wrong ones, as under an exact match. Otherwise it does not show that the answers got better."
)
ADVICE = (
    "Read the samples, to see whether more than their length has changed. If the reward should not pay for length, "
    "add rlhf.LengthPenalty, or train the reward model with length_bias: remove. If the start was often cut off, "
    "compare the models again with a higher max_new_tokens."
)


class _Sizes(NamedTuple):
    """A metric of the answers' size, before and after."""

    start: float
    end: float
    has_moved: bool


def _sizes(key: str, before: Line, after: Line) -> _Sizes:
    start = before.get(key)
    end = after.get(key)
    if start is None or end is None:
        return _Sizes(0, 0, False)
    inside = (
        _end(one, key, "_low") <= other <= _end(one, key, "_high") for one, other in ((before, end), (after, start))
    )
    return _Sizes(start, end, not any(inside))


def _end(line: Line, key: str, side: str) -> float:
    """One end of a metric's interval. Values that are all equal have none."""
    bound = line.get(key + side)
    return line[key] if bound is None else bound


def lacks_overlap(overlap: float, prompts: float | None) -> bool:
    """In a small set, a single prompt exceeds MIN_OVERLAP, and is still no evidence."""
    return overlap < MIN_OVERLAP or (prompts is not None and round(overlap * prompts) < 2)


def length_doubt(before: Line, after: Line) -> str | None:
    """What to say if the reward has clearly risen, and the gain is not shown to hold at equal length."""
    if after.get("reward/gain") is None or _end(after, "reward/gain", "_low") <= 0 or after.get("prompts") == 1:
        return None
    length = _sizes("length/mean", before, after)
    truncated = _sizes("text/truncated", before, after)
    is_extrapolated = after.get(OVERLAP) is not None and lacks_overlap(after[OVERLAP], after.get("prompts"))
    if _holds(after, length.has_moved or truncated.has_moved, is_extrapolated):
        return None
    changes = f"answers went from {number(length.start)} to {number(length.end)} tokens on average"
    if truncated.has_moved:
        changes += f", and from {truncated.start:.0%} to {truncated.end:.0%} cut off"
    cause = "length or truncation" if truncated.has_moved else "length"
    return f"{_claim(after, cause, length)}: {changes}. {_evidence(after, is_extrapolated)} {MEANING}"


def _holds(after: Line, has_moved: bool, is_extrapolated: bool) -> bool:
    if is_extrapolated:
        return False
    if after.get(AT_EQUAL_LENGTH) is None:
        return not has_moved
    gain = after["reward/gain"]
    low = _end(after, AT_EQUAL_LENGTH, "_low")
    if low > LEAST_LEFT * gain:
        return True
    # A gain that is only just clear should not be doubted for an adjustment that hardly changes it.
    if has_moved and _end(after, "reward/gain", "_low") - low > NEGLIGIBLE * gain:
        return False
    return gain - after[AT_EQUAL_LENGTH] <= NEGLIGIBLE * gain


def _claim(after: Line, cause: str, length: _Sizes) -> str:
    if after.get(AT_EQUAL_LENGTH) is None or _end(after, AT_EQUAL_LENGTH, "_high") > MOST * after["reward/gain"]:
        return f"{cause.capitalize()} could explain the gain"
    if length.end < length.start:  # a check that only a brief right answer passes gives the scores that brevity does
        return f"The gain cannot be told apart from the change in {cause}"
    share = "most of " if _end(after, AT_EQUAL_LENGTH, "_low") > 0 else ""
    return f"{cause.capitalize()} explains {share}the gain"


def _evidence(after: Line, is_extrapolated: bool) -> str:
    if after.get(OVERLAP) is None:
        return "The run did not store its first lengths, so only `rlhf evaluate RUN` can give the gain at equal length."
    if after.get(AT_EQUAL_LENGTH) is None:
        return "Too few answers are alike in length to give the gain at equal length."
    caveat = ", by extrapolation, since nearly every answer changed in the same way" if is_extrapolated else ""
    return f"At equal length the gain is {gain_at_equal_length(after)}{caveat}."


def gain_at_equal_length(after: Line) -> str:
    bounds = interval_text(after, AT_EQUAL_LENGTH, "+")
    return number(after[AT_EQUAL_LENGTH], "+") + (f" ({bounds})" if bounds else "")
