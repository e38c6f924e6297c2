"""Decides whether a column holds thumbs (binary ratings), rather than stars, scores, classes or comments."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlhf.data.cells import word_of
from rlhf.utils.columns import columns_among, plain_name

UP = ("true", "1", "+1", "up", "thumbs up", "👍", "yes", "good", "like", "liked", "positive")
DOWN = ("false", "0", "-1", "down", "thumbs down", "👎", "no", "bad", "dislike", "disliked", "negative")
UNRATED = ("n/a", "na", "nan", "none", "null", "-", "unrated")


class ThumbColumns(NamedTuple):
    clear: list[str]  # these certainly hold thumbs
    doubtful: list[str]  # only the user can tell, and it decides which rows are trained on


def thumb_columns(rows: Sequence[Any], names: tuple[str, ...]) -> ThumbColumns:
    """Classifies the columns that have one of these plain names."""
    words: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        if not isinstance(row, dict | Mapping):
            continue
        for key in columns_among(names, tuple(row)):
            word = word_of(row[key])
            if word and word not in UNRATED:
                words[key][word] += 1
    verdicts = {key: _holds_thumbs(plain_name(key), counts, len(rows)) for key, counts in words.items()}
    return ThumbColumns([key for key in words if verdicts[key]], [key for key in words if verdicts[key] is None])


def _holds_thumbs(name: str, counts: Counter[str], rows: int) -> bool | None:
    """Judges by the column's name and by how often each word occurs in it. None means that it is in doubt."""
    others = [word for word in counts if word not in UP + DOWN]
    if not others:
        may_be_comments = name.endswith("feedback") and counts.keys() <= {"good", "yes"} and counts.total() < rows
        return None if may_be_comments else True
    is_a_scale = any(re.fullmatch(r"-?[\d.,]+", word) for word in others)
    if not is_a_scale and 2 * sum(counts[word] for word in others) < counts.total():
        return True if name in ("thumb", "thumbs") else None
    # The lowest score, or the comment "bad", speaks against an answer. The class 0 or "no" does not.
    return None if name == "label" and counts.keys() & DOWN else False
