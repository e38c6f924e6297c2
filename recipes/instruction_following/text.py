"""Splits an answer into words, lines and sentences, for the checkers and the rewriters."""

import re
from collections.abc import Callable
from itertools import pairwise

LIST_MARKER = re.compile(r"(?m)^\s*(?:\d+[.)]|[-*•#]+)\s+")
NO_ABBREVIATION = "".join(rf"(?<!\b{word}\.)" for word in ("Dr", "Mr", "Mrs", "Ms", "St", "vs", r"e\.g", r"i\.e"))
SENTENCE_END = re.compile(rf"""(?<=[.!?]){NO_ABBREVIATION}\s+|(?<=[.!?]["'])\s+""")
STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")
EMPHASIS = re.compile(r"(?<![*\w])(\*\*|\*|_)([^\s*_](?:[^*\n]*?[^\s*])?)\1(?![*\w])")


def plain(text: str) -> str:
    """Without markdown's bold and italics, which change no layout."""
    return EMPHASIS.sub(r"\2", text)


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)?", text)


def has_word(text: str, word: str) -> bool:
    return count_of(text, word) > 0


def count_of(text: str, word: str) -> int:
    """A possessive counts as the word itself."""
    return sum(each.removesuffix("'s") == word for each in words_of(text.lower()))


def lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


def sentences_of(text: str) -> list[str]:
    return [part.strip() for part in SENTENCE_END.split(LIST_MARKER.sub("", plain(text))) if words_of(part)]


def in_parts(text: str, count: int) -> list[str]:
    """The sentences in so many runs of like length, or in fewer if there are too few."""
    sentences = sentences_of(text)
    bounds = [len(sentences) * part // count for part in range(count + 1)]
    return [" ".join(" ".join(sentences[start:end]).split()) for start, end in pairwise(bounds) if start < end]


def marked(text: str, mark: Callable[[str], str]) -> str:
    """Mark the first five long words. A rule is learned much sooner than a random choice would be."""
    return re.sub(r"\b[A-Za-z]{7,}\b", lambda match: mark(match[0]), text, count=5)
