"""This picks the pairs and thumbs that a reward model gets most wrong, and lays them out for a page."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from rlhf.reports.run import StoredRun, is_number
from rlhf.reports.samples import prompt_text
from rlhf.storage.run_files import Record

MOST_MISTAKES = 20


class RatedAnswer(NamedTuple):
    label: str
    text: str
    score: float | None


class Mistake(NamedTuple):
    prompt: str
    probability: float  # that the model gives to the label
    answers: list[RatedAnswer]


def worst_mistakes(rows: Iterable[Record]) -> list[Record]:
    """The scored rows whose label the model finds least likely, of those that it gets wrong."""
    wrong = (row for row in rows if is_number(row.get("probability")) and 0 <= row["probability"] < 0.5)
    return heapq.nsmallest(MOST_MISTAKES, wrong, key=lambda row: row["probability"])


def laid_out(rows: Iterable[Record]) -> list[Mistake]:
    return [Mistake(prompt_text(row), row["probability"], _answers(row)) for row in worst_mistakes(rows)]


def of_last_evaluation(run: StoredRun) -> list[Mistake]:
    """An iteration is evaluated twice if a callback makes it the last. Its later lines then replace the earlier."""
    last = max(run.evaluations(), default=None)
    return laid_out({str(row.get("row")): row for row in run.samples if row["iteration"] == last}.values())


def _answers(row: Record) -> list[RatedAnswer]:
    def answer(label: str, text: str, score: str) -> RatedAnswer:
        return RatedAnswer(label, str(row.get(text, "")), row[score] if is_number(row.get(score)) else None)

    if "rejected" in row:
        return [answer("Chosen", "completion", "reward"), answer("Rejected", "rejected", "rejected_reward")]
    return [answer("Thumb up" if row.get("label") else "Thumb down", "completion", "reward")]
