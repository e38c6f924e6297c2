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
    """1 if it equals the answer, or one of a list of them, ignoring case, spacing and a closing full stop.

    An answer that is stored as a number is compared by value, since a column of floats holds 18 as 18.0.
    """
    text = _normalised(answer_text(completion) or "")
    answers = accepted(answer)
    return float(bool(text) and any(_matches(text, each) for each in answers)) if answers else None


def _normalised(text: str) -> str:
    return re.sub(r"(?<=.) ?[.。।]$", "", " ".join(folded(text).split()))


def _matches(text: str, answer: Any) -> bool:
    if type(answer) in (int, float, Decimal) and NUMBER.fullmatch(text):
        return Decimal(text.replace(",", "")) == Decimal(str(answer))
    return text == _normalised(str(answer))


def similarity(completion: Completion, reference: Any) -> float | None:
    """The F1 of the answer's words against the reference's, or the best against a list of references."""
    answer_words = Counter(words_of(answer_text(completion) or ""))
    texts = [str(each).removesuffix(".0") if isinstance(each, float) else str(each) for each in accepted(reference)]
    references = [Counter(words) for text in texts if (words := words_of(text))]
    return max(
        (2 * (answer_words & each).total() / (answer_words.total() + each.total()) for each in references), default=None
    )


def repetition(completion: Completion, n: int = 3) -> float:
    """Minus the share of its word n-grams that are repeats. An empty answer scores best, so add it to another reward.

    It sees the reasoning too, which is where a model most often loops.
    """
    words = words_of(whole_text(completion))
    ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0
