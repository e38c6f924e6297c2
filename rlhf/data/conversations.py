"""Text, and conversations as other tools write them → checked text, or messages with a `role` and a `content`."""

import re
from collections.abc import Mapping
from typing import Any

from rlhf.data import marks
from rlhf.data.cells import BadContent as BadContent
from rlhf.data.cells import is_empty, parsed, plain
from rlhf.data.files import LONGEST_ROW
from rlhf.data.tool_use import calls_of, result_text
from rlhf.episode import Message, Observation

ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
ROLES |= {"bot": "assistant", "model": "assistant", "ai": "assistant", "prompter": "user"}
RESULT_ROLES = ("observation", "function", "function_response", "tool_response", "tool_result")
ROLES |= dict.fromkeys(RESULT_ROLES, "tool")
CALL_ROLES = ("function_call", "tool_call")  # the content of such a message is the call
REASONING = ("reasoning_content", "thinking", "reasoning")
MEDIA = tuple(
    kind + ending
    for kind in ("image", "img", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files", "_bytes", "_base64")
)
PLAIN_KEYS = frozenset(("role", "content", "from", "value"))
TURN = re.compile(r"\n\n(Human|Assistant):[ ]?")
SPELT_OUT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")  # how JSON with messages begins


def content_of(value: Any) -> Observation:
    """A conversation may still end with an answer."""
    if isinstance(value, str):
        return _transcript(value) if value.startswith("\n\nHuman:") else text_of(value)
    if not isinstance(value, list) and not isinstance(value := plain(value), list):
        return text_of(value)
    if not value:
        raise BadContent("", "the conversation is empty. Fill it in, or remove the row.")
    messages: list[Message] = []
    for number, given in enumerate(value, 1):
        role = given.get("role", given.get("from")) if isinstance(given, Mapping) else None
        if not isinstance(role, str):
            raise BadContent("", f"item {number} is not a message. Each needs a 'role' and a 'content'.")
        if (role := role.lower()) in CALL_ROLES:
            _add_call(messages, given, number)
        else:
            messages += _messages(given, ROLES.get(role, role), number)
    return messages


def cell_content(value: Any, is_conversation: bool = False) -> Observation:
    """Of a row's field, which may hold a conversation as JSON. `is_conversation` if the column's name says so."""
    if isinstance(value, str) and SPELT_OUT.match(value):
        if messages := messages_in(value):
            return content_of(messages)
        if is_conversation:
            raise BadContent("", "this is not a whole list of messages in JSON. Mend it, or remove the row.")
    return content_of(value)


def messages_in(text: str) -> list[Message] | None:
    """None unless the text is all JSON, and of messages."""
    found = parsed(text) if SPELT_OUT.match(text) else None
    if isinstance(found, dict):
        found = found["messages"] if found.keys() == {"messages"} else [found]
    return found if isinstance(found, list) and found and all(map(_is_message, found)) else None


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(
        isinstance(item.get(role), str) and text in item
        for role, text in (("role", "content"), ("role", "tool_calls"), ("role", "function_call"), ("from", "value"))
    )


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
    text_of(messages[end - 1]["content"], f", content of message {end}", messages[end - 1]["role"] == "tool")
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


def _messages(given: Mapping[str, Any], role: str, number: int) -> list[Message]:
    """One, unless it has tools' results among its parts."""
    where, content = f", content of message {number}", given.get("content", given.get("value"))
    # Arrow gives every message every key, and a template may take a null one for present.
    message = {key: value for key, value in given.items() if key not in ("from", "value") and value is not None}
    results: list[Message] = []
    if not given.keys() <= PLAIN_KEYS:
        _read_other_keys(message, f", message {number}")
    if role == "tool" and not _is_parts(content):
        content = result_text(content)
    elif isinstance(content, list):
        content = _read_parts(content, message, results, where)
    elif content is None and any(map(message.get, ("tool_calls", *REASONING))):
        content = ""
    message |= {"role": role, "content": text_of(content, where, may_be_empty=True)}
    return results if results and not content else [*results, message]


def _read_other_keys(message: Message, where: str) -> None:
    if key := next((key for key in message if key in MEDIA and not is_empty(message[key])), None):
        raise BadContent(where, f"it has '{key}', and the model is shown only text. Remove the row.")
    if not is_empty(call := message.get("function_call")):
        del message["function_call"]
        message["tool_calls"] = message.get("tool_calls") or call
    if not is_empty(calls := message.get("tool_calls")):
        message["tool_calls"] = calls_of(calls, where)
    elif calls is not None and calls != []:  # a template would walk over the characters of "[]"
        del message["tool_calls"]


def _add_call(messages: list[Message], given: Mapping[str, Any], number: int) -> None:
    """What the assistant has just said, and the calls that it makes at once, are one turn."""
    text = given.get("content", given.get("value"))
    rest = {key: value for key, value in given.items() if key not in PLAIN_KEYS and value is not None}
    if isinstance(text, str) and (thought := re.match(r"\s*<think>(.*?)</think>", text, re.DOTALL)):
        rest["reasoning_content"] = thought[1].strip()
        text = text[thought.end() :]
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    calls = [*messages[-1].get("tool_calls", ()), *calls_of(text, f", message {number}")]
    messages[-1] |= rest | {"tool_calls": calls}


def _is_parts(content: Any) -> bool:
    """A tool's result may also be a list of its own records."""
    kinds = ("text", "input_text", "output_text", "image", "image_url", "tool_result")
    return isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, Mapping) and (part.get("type") in kinds or part.keys() == {"text"}))
        for part in content
    )


def _read_parts(parts: list[Any], message: Message, results: list[Message], where: str) -> str:
    """Returns their text. Reasoning and calls go into `message`, and tools' results into `results`."""
    texts = []
    for part in parts:
        kind = (part.get("type") or "text") if isinstance(part, Mapping) else None
        if kind is None:
            texts.append(text_of(part, where, may_be_empty=True))
        elif kind in ("text", "input_text", "output_text"):
            texts.append(_part_text(part, "text", where))
        elif kind in ("thinking", "reasoning"):
            message["reasoning_content"] = message.get("reasoning_content", "") + _part_text(part, kind, where)
        elif kind in ("tool_use", *CALL_ROLES):
            message["tool_calls"] = [*message.get("tool_calls", ()), *calls_of(part, where)]
        elif kind == "tool_result":
            identity = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            results += content_of([{"role": "tool", "content": part.get("content"), **identity}])  # type: ignore[arg-type]
        else:
            raise BadContent(where, f"a part is of the type {kind!r:.40}, and only text is read. Remove the row.")
    skipped = [isinstance(part, Mapping) and marks.is_switched_off(part) for part in parts]
    if any(skipped):
        message[marks.BY_SPAN[0]] = [{"train": not is_skipped} for is_skipped in skipped]
    return "".join(texts)


def _part_text(part: Mapping[str, Any], key: str, where: str) -> str:
    text = next((part[name] for name in (key, "text", "value", "content") if part.get(name) is not None), None)
    return text_of(text, where, may_be_empty=True)


def _transcript(text: str) -> list[Message]:
    _, *pieces = TURN.split(text_of(text))
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": "user" if speaker == "Human" else "assistant", "content": said} for speaker, said in turns]


def as_transcript(messages: list[Message]) -> str:
    """Anthropic's form, for a model without a chat template."""
    names = {"user": "Human"}
    turns = (f"\n\n{names.get(m['role'], m['role'].capitalize())}: {m['content']}" for m in messages)
    return "".join(turns) + "\n\nAssistant:"
