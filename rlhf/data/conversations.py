"""Checks a text, or converts a conversation in another tool's format to messages with a `role` and a `content`."""

import re
from collections.abc import Mapping
from typing import Any

from rlhf.chat.messages import REASONING_KEYS
from rlhf.data import marks
from rlhf.data.cells import BadContent, is_empty, parsed, plain
from rlhf.data.files import MAX_ROW_CHARACTERS
from rlhf.data.tool_use import calls_of, result_text
from rlhf.episode import Message, Observation

RESULT_ROLES = ("observation", "function", "function_response", "tool_response", "tool_result")
# Other formats' names for the roles.
ROLES = {"human": "user", "prompter": "user"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant")
ROLES |= dict.fromkeys(RESULT_ROLES, "tool")
CALL_ROLES = ("function_call", "tool_call")  # the content of such a message is the call
TEXT_PARTS = ("text", "input_text", "output_text")  # the types of a content's parts that hold text
MEDIA = tuple(
    kind + ending
    for kind in ("image", "img", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files", "_bytes", "_base64")
)
PLAIN_KEYS = frozenset(("role", "content", "from", "value"))
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant):[ ]?")
JSON_START = re.compile(r"""\s*(\[\s*)?\{\s*["']""")  # how JSON with messages begins


def content_of(value: Any) -> Observation:
    """Returns checked text or messages. A conversation may still end with an answer."""
    if isinstance(value, str):
        return _read_transcript(value) if value.startswith("\n\nHuman:") else text_of(value)
    if not isinstance(value, list):
        value = plain(value)
    if not isinstance(value, list):
        return text_of(value)
    if not value:
        raise BadContent("", "the conversation is empty. Fill it in, or remove the row.")
    messages: list[Message] = []
    for number, raw_message in enumerate(value, 1):
        role = raw_message.get("role", raw_message.get("from")) if isinstance(raw_message, Mapping) else None
        if not isinstance(role, str):
            raise BadContent("", f"item {number} is not a message. Each needs a 'role' and a 'content'.")
        role = role.lower()
        if role in CALL_ROLES:
            _add_call(messages, raw_message, number)
        else:
            messages += _read_message(raw_message, ROLES.get(role, role), number)
    return messages


def cell_content(value: Any, is_conversation: bool = False) -> Observation:
    """Like `content_of`, for a cell, which may hold a conversation as JSON text.

    `is_conversation` means that the column's name promises one, so broken JSON is an error and not a prompt.
    """
    if isinstance(value, str) and JSON_START.match(value):
        if messages := messages_in(value):
            return content_of(messages)
        if is_conversation:
            raise BadContent("", "this is not a whole list of messages in JSON. Fix it, or remove the row.")
    return content_of(value)


def messages_in(text: str) -> list[Message] | None:
    """The messages that the text holds as JSON. None if it is anything else, or has more than that JSON."""
    value = parsed(text) if JSON_START.match(text) else None
    if isinstance(value, dict):
        value = value["messages"] if value.keys() == {"messages"} else [value]
    return value if isinstance(value, list) and value and all(map(_is_message, value)) else None


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(
        isinstance(item.get(role), str) and text in item
        for role, text in (("role", "content"), ("role", "tool_calls"), ("role", "function_call"), ("from", "value"))
    )


def observation_of(value: Any) -> Observation:
    """Checks what an environment returned. Unlike a prompt, it may be empty, or a single message."""
    if isinstance(value, str):
        return text_of(value.encode(errors="replace").decode(), may_be_empty=True)
    return content_of([value] if isinstance(value, Mapping) else value)


def without_answer(messages: list[Message]) -> tuple[list[Message], str | None]:
    """Splits a conversation into its prompt and the text of the answer at its end, which is None if there is none."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    if end == 0 or (end < len(messages) and all(message["role"] == "system" for message in messages[:end])):
        raise BadContent(
            "", "the conversation has nothing but the assistant's answer. Add a prompt, or remove the row."
        )
    last = messages[end - 1]
    text_of(last["content"], f", content of message {end}", may_be_empty=last["role"] == "tool")
    return messages[:end], joined_text(messages[end:]) or None


def joined_text(content: Observation) -> str:
    return content if isinstance(content, str) else "\n".join(message["content"] for message in content)


def text_of(value: Any, where: str = "", may_be_empty: bool = False) -> str:
    """Returns the value if it is valid text. `where` is its location within the row, for the error."""
    if not isinstance(value, str):
        raise BadContent(where, f"expected text, found {value!r:.60}. Make it a string, or remove the row.")
    if not may_be_empty and (not value or value.isspace()):
        raise BadContent(where, "the prompt is empty. Fill it in, or remove the row.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise BadContent(where, f"the text has over {MAX_ROW_CHARACTERS:,} characters. Shorten it, or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadContent(where, "the text holds half of a surrogate pair. Fix it, or remove the row.") from None
    return value


def _read_message(raw_message: Mapping[str, Any], role: str, number: int) -> list[Message]:
    """Returns one message, preceded by a tool message for each tool result among its parts."""
    where = f", content of message {number}"
    content = raw_message.get("content", raw_message.get("value"))
    # Arrow gives every message every key, and a template may take a null one for present.
    message = {key: value for key, value in raw_message.items() if key not in ("from", "value") and value is not None}
    results: list[Message] = []
    if not raw_message.keys() <= PLAIN_KEYS:
        _read_other_keys(message, f", message {number}")
    if role == "tool" and not _is_parts(content):
        content = result_text(content)
    elif isinstance(content, list):
        content = _read_parts(content, message, results, where)
    elif content is None and any(map(message.get, ("tool_calls", *REASONING_KEYS))):
        content = ""
    message |= {"role": role, "content": text_of(content, where, may_be_empty=True)}
    return results if results and not content else [*results, message]


def _read_other_keys(message: Message, where: str) -> None:
    """Refuses media, and puts the tool calls into the standard form, in place."""
    for key, value in message.items():
        if key in MEDIA and not is_empty(value):
            raise BadContent(where, f"it has '{key}', and the model is shown only text. Remove the row.")
    call = message.get("function_call")
    if not is_empty(call):
        del message["function_call"]
        message["tool_calls"] = message.get("tool_calls") or call
    calls = message.get("tool_calls")
    if not is_empty(calls):
        message["tool_calls"] = calls_of(calls, where)
    elif calls is not None and calls != []:  # a template would loop over the characters of "[]"
        del message["tool_calls"]


def _add_call(messages: list[Message], raw_message: Mapping[str, Any], number: int) -> None:
    """Merges a call into the assistant's last message: its text and its parallel calls are one turn."""
    text = raw_message.get("content", raw_message.get("value"))
    other_keys = {key: value for key, value in raw_message.items() if key not in PLAIN_KEYS and value is not None}
    if isinstance(text, str) and (thought := re.match(r"\s*<think>(.*?)</think>", text, re.DOTALL)):
        other_keys["reasoning_content"] = thought[1].strip()
        text = text[thought.end() :]
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    calls = [*messages[-1].get("tool_calls", ()), *calls_of(text, f", message {number}")]
    messages[-1] |= other_keys | {"tool_calls": calls}


def _is_parts(content: Any) -> bool:
    """Whether the content is a list of parts. A tool's result may also be a list of its own records."""
    kinds = (*TEXT_PARTS, "image", "image_url", "tool_result")
    return isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, Mapping) and (part.get("type") in kinds or part.keys() == {"text"}))
        for part in content
    )


def _read_parts(parts: list[Any], message: Message, results: list[Message], where: str) -> str:
    """Returns the parts' text. Reasoning and tool calls go into `message`, and tool results into `results`."""
    texts = []
    for part in parts:
        kind = (part.get("type") or "text") if isinstance(part, Mapping) else None
        if kind is None:
            texts.append(text_of(part, where, may_be_empty=True))
        elif kind in TEXT_PARTS:
            texts.append(_part_text(part, "text", where))
        elif kind in ("thinking", "reasoning"):
            message["reasoning_content"] = message.get("reasoning_content", "") + _part_text(part, kind, where)
        elif kind in ("tool_use", *CALL_ROLES):
            message["tool_calls"] = [*message.get("tool_calls", ()), *calls_of(part, where)]
        elif kind == "tool_result":
            call_id = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            results += content_of([{"role": "tool", "content": part.get("content"), **call_id}])  # type: ignore[arg-type]
        else:
            raise BadContent(where, f"a part is of the type {kind!r:.40}, and only text is read. Remove the row.")
    skipped = [isinstance(part, Mapping) and marks.is_switched_off(part) for part in parts]
    if any(skipped):
        message[marks.BY_SPAN[0]] = [{"train": not is_skipped} for is_skipped in skipped]
    return "".join(texts)


def _part_text(part: Mapping[str, Any], key: str, where: str) -> str:
    text = next((part[name] for name in (key, "text", "value", "content") if part.get(name) is not None), None)
    return text_of(text, where, may_be_empty=True)


def _read_transcript(text: str) -> list[Message]:
    """Parses Anthropic's "Human: … Assistant: …" format."""
    _, *pieces = TRANSCRIPT_TURN.split(text_of(text))
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": "user" if speaker == "Human" else "assistant", "content": content} for speaker, content in turns]


def as_transcript(messages: list[Message]) -> str:
    """Writes Anthropic's "Human: … Assistant: …" format, for a model without a chat template."""
    names = {"user": "Human"}
    turns = (f"\n\n{names.get(m['role'], m['role'].capitalize())}: {m['content']}" for m in messages)
    return "".join(turns) + "\n\nAssistant:"
