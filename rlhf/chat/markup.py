"""Tells a template's control tokens from text, so that a message which quotes one is still tokenised as text."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

# Put inside a quoted marker, it hides the marker from the template, and the text is later tokenised on either side of
# it. It is drawn afresh so that no message can hold it, and is all digits so that no template's filter changes it.
CUT = str(10**24 + secrets.randbelow(10**24))
LOOKBACK = 64  # characters before a text that may affect how it is tokenised


class Markup:
    """A tokenizer's markers: its special tokens, and any other added token that occurs in `template_text`."""

    def __init__(self, tokenizer: Any, template_text: str = "") -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special = {token.content: id for id, token in added.items() if token.special}
        # Some vocabularies add runs of white space, or common words, which a template holds as ordinary text.
        self.markers = self.special | {
            token.content: id
            for id, token in added.items()
            if re.search(r"[^\w\s]", token.content) and token.content in template_text
        }
        longest_first = sorted((name for name in self.markers if len(name) > 1), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # the fallback never matches

    def escaped(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Copies a text or JSON value with `CUT` inside every marker, except those in `keep`."""
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(inner) for inner in value]
        if not isinstance(value, str):
            return value
        # One marker may lie within another, so this repeats until nothing changes.
        while True:
            escaped = self.pattern.sub(lambda match: match[0] if match[0] in keep else _with_cut(match[0]), value)
            if escaped == value:
                return value
            value = escaped

    def encode(self, text: str, after: str = "") -> list[int]:
        """The token ids of a text that follows the text `after`."""
        return self.encode_pieces([text], after)[0]

    def encode_pieces(self, pieces: Sequence[str], after: str = "") -> list[list[int]]:
        """The token ids of each consecutive piece of one text. No token spans two pieces."""
        encoded = []
        for piece in pieces:
            first, *others = piece.split(CUT)
            ids = self._continuation(first, after.rpartition(CUT)[2][-LOOKBACK:])
            for part in others:
                ids += self._continuation(part, "\n")
            encoded.append(ids)
            after = piece or after
        return encoded

    def _continuation(self, text: str, context: str) -> list[int]:
        """Tokenises a text as it would be after `context`. On its own, it would gain a space under SentencePiece."""
        for before in dict.fromkeys([context, "\n"]) if context else ():
            alone, joined = self._tokenize([before, before + text])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self._tokenize([text])[0]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def _with_cut(marker: str) -> str:
    """Puts `CUT` after the marker's first word. Tokenizers split there anyway, so the text gets its usual tokens."""
    word = re.search(r"[^\W\d_]+(?=[\W\d_])", marker)
    index = word.end() if word else 1
    return marker[:index] + CUT + marker[index:]


def unescaped(text: str) -> str:
    return text.replace(CUT, "")


def common_prefix(one: str, other: str) -> str:
    """The common prefix of two texts. It never ends inside a tag, so `<think>` and `</think>` share nothing."""
    length = next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    if length is None:
        return min(one, other, key=len)
    unfinished = re.search(r"(<[^<>\n]*|\[/?[A-Z_]*)\Z", one[max(length - LOOKBACK, 0) : length])
    return one[: length - (len(unfinished[0]) if unfinished else 0)]
