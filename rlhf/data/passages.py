"""Extracts the texts of the passages and choices beside a prompt, and checks whether the prompt has them already."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rlhf.data.cells import BadContent, plain
from rlhf.data.conversations import text_of
from rlhf.utils.columns import columns_among

# The keys of a record that hold a passage. Its others may be labels, which the model must not see.
TEXT_KEYS = (
    *("text", "texts", "content", "contents", "page_content", "body", "passage", "passages", "passage_text"),
    *("context", "contexts", "paragraph", "paragraphs", "paragraph_text", "sentences", "snippet"),
)
PREFIX_LENGTH = 100  # characters. A prompt with this much of a passage has the passage; a mere quotation is shorter


class Passage(NamedTuple):
    text: str
    title: str = ""

    def __str__(self) -> str:
        return f"{self.title}\n\n{self.text}" if self.title else self.text


def single_spaced(text: str) -> str:
    """Collapses white space, so that texts can be compared."""
    return " ".join(text.split())


def strings_in(value: Any) -> list[str]:
    """Every text in the value, at any depth, except the roles of messages."""
    value = plain(value)
    if isinstance(value, Mapping):
        value = [inner for key, inner in value.items() if key not in ("role", "from")]
    if isinstance(value, list):
        return [text for item in value for text in strings_in(item)]
    return [text_of(value)] if isinstance(value, str) and value.strip() else []


def holds_all(prompt: str, value: Any) -> bool:
    """Whether the prompt contains every text in the value."""
    prompt_text = single_spaced(prompt)
    return all(single_spaced(text) in prompt_text for text in strings_in(value))


def unseen_passages(value: Any, prompt: str) -> list[str]:
    """The passages that the prompt lacks. A prompt that has the beginning of one was made from it, and truncated."""
    if holds_all(prompt, value):
        return []
    prompt_text = single_spaced(prompt)
    # A passage that was cut very short is the prompt's last part, as in "Sum up: One two".
    *lead, last_part = re.split(r":\s|\n", prompt.strip())
    ending = single_spaced(last_part).rstrip(".… ") if lead else ""

    def is_shown(text: str) -> bool:
        return text[:PREFIX_LENGTH] in prompt_text or (" " in ending and text.startswith(ending))

    return [str(passage) for passage in _passages(plain(value)) if not is_shown(single_spaced(passage.text))]


def _passages(value: Any) -> list[Passage]:
    """The passages in a text, a record such as `{"title": …, "text": …}`, a list of those, or a record of lists."""
    if isinstance(value, list):
        return [passage for item in value for passage in _passages(item)]
    if not isinstance(value, Mapping) or not strings_in(value):
        return [Passage(text) for text in strings_in(value)]
    keys = columns_among(TEXT_KEYS, tuple(value))
    if not keys:
        raise BadContent(
            "",
            f"none of {list(value)!r:.200} is known to hold a passage. Call that key 'text', or set prompt_column to "
            "leave the column out.",
        )
    titles = next((value[key] for key in columns_among(("title", "titles"), tuple(value))), None)
    texts = value[keys[0]]
    if not (isinstance(titles, list) and isinstance(texts, list) and len(titles) == len(texts)):
        titles = [titles]
        texts = [texts]
    separator = " " if keys[0] == "sentences" else "\n\n"
    passages = []
    for title, parts in zip(titles, texts, strict=True):
        if text := separator.join(str(part).strip() for part in _passages(parts)):
            passages.append(Passage(text, " ".join(strings_in(title))))
    return passages


def lacks_choices(prompt: str, choices: Any) -> bool:
    """Whether the prompt lacks a choice. They are a list, a record with `text` as in ARC, or a mapping from letters."""
    if isinstance(choices, Mapping) and "text" in choices:
        return lacks_choices(prompt, choices["text"])
    if isinstance(choices, Mapping) and all(len(str(key)) == 1 for key in choices):
        choices = list(choices.values())
    if isinstance(choices, list):
        return any(
            _lacks_number(prompt, choice) if type(choice) in (int, float) else lacks_choices(prompt, choice)
            for choice in choices
        )
    return not holds_all(prompt, choices)


def _lacks_number(prompt: str, number: float) -> bool:
    digits = re.escape(str(number).removesuffix(".0"))
    return not re.search(rf"(?<!\d){digits}(?!\d)" if number % 1 == 0 else digits, prompt)
