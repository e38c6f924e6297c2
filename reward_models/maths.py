"""A reward for the right answer to a problem. It needs math-verify."""

from typing import Any

from math_verify import parse, verify

COLUMNS = ("answer", "ground_truth", "solution", "label", "labels")


def correct(completion: str, **columns: Any) -> float | None:
    """1 if the completion's final answer equals verl's ground truth, or one of `COLUMNS`. None without one.

    Of a worked solution in GSM8K's form, what follows `####` is the answer.
    """
    nested = (columns.get("reward_model") or {}).get("ground_truth")
    given = next((value for value in (*map(columns.get, COLUMNS), nested) if value is not None), None)
    text = "" if given is None else str(given).rpartition("####")[2].strip()
    expected = text and parse(text if "$" in text or "\\boxed" in text else f"${text}$")
    return float(verify(expected, parse(completion))) if expected else None
