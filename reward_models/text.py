"""Rewards that look at the text alone, or compare it with a column."""

import re
from collections import Counter
from decimal import Decimal
from typing import Any

from reward_models.inputs import Completion, accepted, answer_text, whole_text
from reward_models.words import folded, words_of

NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e[-+]?\d{1,3})?")


class Regex:
    """1 if the pattern occurs in the completion or, with `whole`, matches all of it but the space around it.

    It sees the reasoning too, so that it can check the format.
    """

    def __init__(self, pattern: str, whole: bool = False) -> None:
        self.pattern = re.compile(pattern)
        self.whole = whole

    def __call__(self, completion: Completion) -> float:
        text = whole_text(completion)
        return float(bool(self.pattern.fullmatch(text.strip()) if self.whole else self.pattern.search(text)))


def exact_match(completion: Completion, answer: Any) -> float | None:
    """1 if it is the answer, or one of a list of them, whatever the case, the spacing and a closing full stop.

    An answer that is stored as a number is compared by value, since a column of floats holds 18 as 18.0.
    """
    given = _plain(answer_text(completion) or "")
    answers = accepted(answer)
    return float(bool(given) and any(_matches(given, each) for each in answers)) if answers else None


def _plain(text: str) -> str:
    return re.sub(r"(?<=.) ?[.。।]$", "", " ".join(folded(text).split()))


def _matches(given: str, answer: Any) -> bool:
    if type(answer) in (int, float, Decimal) and NUMBER.fullmatch(given):
        return Decimal(given.replace(",", "")) == Decimal(str(answer))
    return given == _plain(str(answer))


def similarity(completion: Completion, reference: Any) -> float | None:
    """The F1 of the answer's words against the reference's, or the best against a list of references."""
    found = Counter(words_of(answer_text(completion) or ""))
    texts = [str(each).removesuffix(".0") if isinstance(each, float) else str(each) for each in accepted(reference)]
    references = [Counter(words) for text in texts if (words := words_of(text))]
    return max((2 * (found & each).total() / (found.total() + each.total()) for each in references), default=None)


def repetition(completion: Completion, n: int = 3) -> float:
    """Minus the share of its runs of `n` words that it has had before. Silence meets it too, so it suits a sum.

    It sees the reasoning too, which is where a model most often goes round in circles.
    """
    words = words_of(whole_text(completion))
    runs = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return len(set(runs)) / len(runs) - 1 if runs else 0.0
