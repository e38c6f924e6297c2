"""Splits an answer into words, lines and sentences, for the checkers and the rewriters."""

import re
from collections.abc import Callable
from itertools import pairwise

LIST_MARKER = re.compile(r"(?m)^\s*(?:\d+[.)]|[-*•#]+)\s+")
SENTENCE_END = re.compile(r"""(?<=[.!?])\s+|(?<=[.!?]["'])\s+""")


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)?", text)


def has_word(text: str, word: str) -> bool:
    return word in words_of(text.lower())


def lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines()]


def sentences_of(text: str) -> list[str]:
    return [part.strip() for part in SENTENCE_END.split(LIST_MARKER.sub("", text)) if words_of(part)]


def in_parts(text: str, count: int) -> list[str]:
    """The sentences in so many runs of like length, or in fewer if there are too few."""
    sentences = sentences_of(text)
    bounds = [len(sentences) * part // count for part in range(count + 1)]
    return [" ".join(" ".join(sentences[start:end]).split()) for start, end in pairwise(bounds) if start < end]


def marked(text: str, mark: Callable[[str], str]) -> str:
    """Mark the first five long words. A rule is learned much sooner than a random choice would be."""
    return re.sub(r"\b[A-Za-z]{7,}\b", lambda match: mark(match[0]), text, count=5)
