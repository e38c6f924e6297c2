"""Which tokens are markup, and how a message that quotes one is kept as text."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

# Put inside a quoted marker, it hides the marker from the template, and the text is later tokenised on either side of
# it. It is drawn afresh so that no message can hold it, and is all digits so that no template's filter changes it.
CUT = str(10**24 + secrets.randbelow(10**24))
CONTEXT = 64  # characters before a text that may affect how it is tokenised


class Markup:
    """The special tokens, and any other added token that stands in `template_text`."""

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
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def quoted(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy of a text or of JSON values, in which no marker is one but those in `keep`."""
        if isinstance(value, Mapping):
            return {self.quoted(key): self.quoted(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.quoted(inner) for inner in value]
        if not isinstance(value, str):
            return value
        # One marker may lie within another.
        while (cut := self.pattern.sub(lambda found: found[0] if found[0] in keep else _cut(found[0]), value)) != value:
            value = cut
        return value

    def encode(self, text: str, after: str = "") -> list[int]:
        """The ids of a text that follows `after`."""
        return self.encode_pieces([text], after)[0]

    def encode_pieces(self, pieces: Sequence[str], after: str = "") -> list[list[int]]:
        """The ids of each piece of one text. No token spans two of them."""
        encoded = []
        for piece in pieces:
            first, *others = piece.split(CUT)
            ids = self._continuation(first, after.rpartition(CUT)[2][-CONTEXT:])
            for part in others:
                ids += self._continuation(part, "\n")
            encoded.append(ids)
            after = piece or after
        return encoded

    def _continuation(self, text: str, context: str) -> list[int]:
        """Tokenised alone, a continuation would gain a space under SentencePiece."""
        for before in dict.fromkeys([context, "\n"]) if context else ():
            alone, joined = self._ids([before, before + text])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self._ids([text])[0]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def _cut(marker: str) -> str:
    """Tokenizers end a word after its letters, so a cut there gives the usual tokens of this text."""
    word = re.search(r"[^\W\d_]+(?=[\W\d_])", marker)
    place = word.end() if word else 1
    return marker[:place] + CUT + marker[place:]


def unquoted(text: str) -> str:
    return text.replace(CUT, "")


def shared_start(one: str, other: str) -> str:
    """It never ends inside a tag: what `<think>` and `</think>` begin with is nothing."""
    length = next((place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
    if length is None:
        return min(one, other, key=len)
    unfinished = re.search(r"(<[^<>\n]*|\[/?[A-Z_]*)\Z", one[max(length - CONTEXT, 0) : length])
    return one[: length - (len(unfinished[0]) if unfinished else 0)]
