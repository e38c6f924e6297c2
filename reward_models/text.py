"""Rewards that look at the text alone, or compare it with a column."""

import re
from collections import Counter
from typing import Any


class Regex:
    """1 if the pattern occurs in the completion or, with `whole`, matches all of it but the space around it."""

    def __init__(self, pattern: str, whole: bool = False) -> None:
        self.pattern, self.whole = re.compile(pattern), whole

    def __call__(self, completion: str) -> float:
        return float(
            bool(self.pattern.fullmatch(completion.strip()) if self.whole else self.pattern.search(completion))
        )


def exact_match(completion: str, answer: Any) -> float | None:
    """1 if it is the answer, or one of a list of them, whatever the case, the spacing and a closing full stop."""

    def plain(text: Any) -> str:
        return " ".join(str(text).casefold().split()).removesuffix(".")

    answers = [plain(each) for each in (answer if isinstance(answer, list) else [answer]) if each not in (None, "")]
    return float(plain(completion) in answers) if answers else None


def similarity(completion: str, reference: str | None) -> float | None:
    """The F1 of its words against the reference's."""
    found, expected = Counter(_words(completion)), Counter(_words(reference or ""))
    return 2 * (found & expected).total() / (found.total() + expected.total()) if expected else None


def repetition(completion: str, n: int = 3) -> float:
    """Minus the share of its runs of `n` words that it has had before. Silence meets it too, so it suits a sum."""
    words = _words(completion)
    runs = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return len(set(runs)) / len(runs) - 1 if runs else 0.0


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
