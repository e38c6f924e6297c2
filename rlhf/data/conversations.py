"""Text, and conversations as other tools write them → checked text, or messages with a `role` and a `content`."""

import re
from collections.abc import Mapping
from typing import Any

from rlhf.data.files import LONGEST_ROW
from rlhf.episode import Message, Observation

ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
ROLES |= {"bot": "assistant", "model": "assistant", "ai": "assistant", "prompter": "user"}
TURN = re.compile(r"\n\n(Human|Assistant):[ ]?")


class BadContent(Exception):
    """The caller knows where it stands. `args` are any place within it, and what is wrong."""


def content_of(value: Any) -> Observation:
    """A conversation may still end with an answer."""
    if isinstance(value, str):
        return _transcript(value) if value.startswith("\n\nHuman:") else text_of(value)
    if not isinstance(value, list):
        return text_of(value)
    if not value:
        raise BadContent("", "the conversation is empty. Fill it in, or remove the row.")
    return [_message(message, number) for number, message in enumerate(value, 1)]


def observation_of(value: Any) -> Observation:
    """Of an environment. Unlike a prompt, it may be empty, or a lone message."""
    if isinstance(value, str):
        return text_of(value.encode(errors="replace").decode(), may_be_empty=True)
    return content_of([value] if isinstance(value, Mapping) else value)


def without_answer(messages: list[Message]) -> tuple[list[Message], str | None]:
    """The prompt, and the answer that followed it, if one did."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    if end == 0 or (end < len(messages) and all(message["role"] == "system" for message in messages[:end])):
        raise BadContent(
            "", "the conversation has nothing but the assistant's answer. Add a prompt, or remove the row."
        )
    text_of(messages[end - 1]["content"], f", content of message {end}")
    return messages[:end], "\n".join(message["content"] for message in messages[end:]) or None


def text_of(value: Any, where: str = "", may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise BadContent(where, f"expected text, found {value!r:.60}. Make it a string, or remove the row.")
    if not may_be_empty and (not value or value.isspace()):
        raise BadContent(where, "the prompt is empty. Fill it in, or remove the row.")
    if len(value) > LONGEST_ROW:
        raise BadContent(where, f"the text has over {LONGEST_ROW:,} characters. Shorten it, or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadContent(where, "the text holds half of a surrogate pair. Mend it, or remove the row.") from None
    return value


def _message(message: Any, number: int) -> Message:
    role = message.get("role", message.get("from")) if isinstance(message, Mapping) else None
    if not isinstance(role, str):
        raise BadContent("", f"item {number} is not a message. Each needs a 'role' and a 'content'.")
    where, content = f", content of message {number}", message.get("content", message.get("value"))
    if isinstance(content, list):
        content = "".join(_part(part, where) for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    own = {"role": ROLES.get(role.lower(), role.lower()), "content": text_of(content, where, may_be_empty=True)}
    # Arrow gives every message every key, and a template may take a null one for present.
    return {key: value for key, value in message.items() if key not in ("from", "value") and value is not None} | own


def _part(part: Any, where: str) -> str:
    if isinstance(part, Mapping):
        if (kind := part.get("type") or "text") not in ("text", "input_text", "output_text"):
            raise BadContent(where, f"a part is of the type {kind!r:.40}, and only text is read. Remove the row.")
        part = part.get("text") if part.get("text") is not None else part.get("value")
    return text_of(part, where, may_be_empty=True)


def _transcript(text: str) -> list[Message]:
    _, *pieces = TURN.split(text_of(text))
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": "user" if speaker == "Human" else "assistant", "content": said} for speaker, said in turns]


def as_transcript(messages: list[Message]) -> str:
    """Anthropic's form, for a model without a chat template."""
    names = {"user": "Human"}
    turns = (f"\n\n{names.get(m['role'], m['role'].capitalize())}: {m['content']}" for m in messages)
    return "".join(turns) + "\n\nAssistant:"
