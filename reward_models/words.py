"""Splits text into words, in any script."""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Python's \w leaves out combining marks, which are the vowels of Indic scripts.
_MARKS = "".join(chr(code) for code in range(0x300, 0x10000) if unicodedata.category(chr(code)).startswith("M"))
_WORD = re.compile(rf"(?=\w)[{_UNSPACED}][{_MARKS}]*|(?:[^\W{_UNSPACED}][{_MARKS}]*|(?<=\d)\.(?=\d))+")
_INSIDE_A_WORD = re.compile(r"(?<=\w)'(?=\w)|(?<=\d),(?=\d{3}(?!\d))")


def folded(text: str) -> str:
    """Removes differences of case, width and composition. Superscripts stay, since 10² is not 102."""
    decomposed = (char if unicodedata.category(char) == "No" else unicodedata.normalize("NFKD", char) for char in text)
    return unicodedata.normalize("NFC", "".join(decomposed).casefold()).replace("’", "'")


def words_of(text: str) -> list[str]:
    """The folded words, without punctuation. "Don't", "3.14" and "1,000" are one word each."""
    return _WORD.findall(_INSIDE_A_WORD.sub("", folded(text)))


def word_count(text: str) -> int:
    """Counts as a word processor does: what spaces set apart, and each character of a script that has no spaces."""
    return sum(max(len(words_of(part)), 1) if re.search(f"[{_UNSPACED}]", part) else 1 for part in text.split())
