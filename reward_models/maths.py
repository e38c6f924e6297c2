"""A reward for the right answer to a problem. It needs math-verify."""

from typing import Any

from math_verify import parse, verify


def correct(completion: str, answer: Any = None, reward_model: dict[str, Any] | None = None) -> float | None:
    """1 if the completion's final answer equals the column `answer`, or verl's ground truth. None without one.

    Of a worked solution in GSM8K's form, what follows `####` is the answer.
    """
    given = (reward_model or {}).get("ground_truth") if answer is None else answer
    text = "" if given is None else str(given).rpartition("####")[2].strip()
    expected = text and parse(text if "$" in text or "\\boxed" in text else f"${text}$")
    return float(verify(expected, parse(completion))) if expected else None
