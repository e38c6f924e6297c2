"""A reward for the correct final answer to a maths problem. It needs math-verify."""

from collections.abc import Mapping
from typing import Any

from reward_models.inputs import Completion, accepted, answer_text, column, decoded
from reward_models.maths_equality import is_equal
from reward_models.maths_extraction import final_answers, has_marked_answer, is_worked_solution

COLUMNS = ("ground_truth", "final_answer", "expected_answer", "answer", "reward_model", "label", "labels", "solution")
NO_ANSWER = ("proof", "notfound")  # NuminaMath's words for a problem without one


def correct(completion: Completion, **columns: Any) -> float | None:
    """1 if the completion's final answer equals the ground truth in the first of `COLUMNS`. None without one."""
    truths = _ground_truths(columns)
    if not truths:
        return None
    text = answer_text(completion) or ""
    return float(any(_is_correct(text, truth) for truth in truths))


def _is_correct(text: str, truth: str) -> bool:
    answers = final_answers(text, in_words=not any(map(str.isdigit, truth)))
    # Several values are right if they are one value in several forms, or if together they are a truth of several parts.
    if answers and all(is_equal(truth, answer) for answer in answers):
        return True
    return len(answers) > 1 and is_equal(truth, ", ".join(answers))


def _ground_truths(columns: Mapping[str, Any]) -> list[str]:
    """The accepted answers in the first of `COLUMNS` that has any. A completion needs to match only one of them."""
    solution = str(column(columns, "solution"))
    for name in COLUMNS:
        cell = decoded(column(columns, name))
        if name == "reward_model" and not isinstance(cell, Mapping):
            cell = column(columns, "reward_model.ground_truth")  # as a table flattens verl's dict
        if isinstance(cell, Mapping):
            texts = _ground_truths(cell)
        elif name.startswith("label") and (isinstance(cell, bool) or has_marked_answer(solution)):
            continue  # it is a topic, or a rating of some other answer
        else:
            texts = [_stated_answer(str(each)) for each in accepted(cell)]
        texts = [text for text in texts if text]
        if texts:
            if name == "final_answer":  # OlympiadBench lists the parts of one answer
                texts = [", ".join(texts)]
            return [text for text in texts if text not in NO_ANSWER]
    return []


def _stated_answer(text: str) -> str:
    """The ground truth in a cell, which may hold a whole worked solution."""
    return ", ".join(final_answers(text, in_words=True)) if is_worked_solution(text) else text.strip()
