"""Messages in the one form that the rest of this package reads, whatever the template."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlhf.episode import Message, Observation

INSTRUCTING_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one of them
THINK = ("<think>", "</think>")


class BadMessage(ValueError):
    """The caller knows where it stands."""


def as_messages(content: Observation, role: str = "user") -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def with_system_prompt(content: Observation, system_prompt: str | None) -> Observation:
    """Unless it has one of its own."""
    if system_prompt is None or any(message["role"] in INSTRUCTING_ROLES for message in as_messages(content)):
        return content
    return [{"role": "system", "content": system_prompt}, *as_messages(content)]


def with_answer(prompt: Observation, answer: Observation) -> list[Message]:
    """A prompt that ends with the beginning of the answer is joined to the rest of it."""
    *earlier, last = as_messages(prompt)
    if last["role"] == "assistant" and isinstance(answer, str):
        return [*earlier, last | {"content": last["content"] + answer}]
    return [*earlier, last, *as_messages(answer, "assistant")]


def call_message(calls: Sequence[tuple[str, dict[str, Any]]], content: str = "") -> Message:
    """Mistral's templates insist on an id of nine letters or digits."""
    described = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": described}


def result_message(number: int, name: str, text: str) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05}", "content": text}


def normalised(message: Message) -> Message:
    """With any reasoning under `reasoning_content`, and each call's arguments as a mapping."""
    if len(message) == 2:
        return message
    own = {key: value for key, value in message.items() if key not in (*REASONING_KEYS, "tool_calls")}
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        if not isinstance(reasoning, str):
            raise BadMessage(f"a message's reasoning is {reasoning!r:.60}. Make it text")
        marked = re.fullmatch(r"\s*<think>\n?(.*?)\n?</think>\s*", reasoning, re.DOTALL)  # the template adds its own
        own["reasoning_content"] = marked[1] if marked else reasoning
    if calls := message.get("tool_calls"):
        own["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return own


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadMessage(f"the tool call {call!r:.80} names no function. Give it a 'name' and 'arguments'")
    arguments = function.get("arguments", function.get("parameters")) or {}
    try:
        arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise BadMessage(f"the arguments of the tool call {function!r:.100} are no JSON object. Mend them")
    around = {key: value for key, value in call.items() if key not in ("name", "arguments", "parameters")}
    return around | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def with_arguments(call: Mapping[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": call["function"] | {"arguments": arguments}}


def as_plain_text(message: Message) -> str:
    """All that it says, for a model that has no way of its own to read reasoning and tool calls."""
    message = normalised(message)
    reasoning = message.get("reasoning_content")
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [reasoning and reasoning.join(THINK), message["content"], *calls]))


class Excerpts:
    """Short conversations that end as a long one does at some message, so that each costs little to render."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages
        first_turn = next((place for place, m in enumerate(messages) if m["role"] not in INSTRUCTING_ROLES), 0)
        self._instructions = list(messages[:first_turn])
        self._starts: list[tuple[int, int] | None] = []  # for each message: the answer before it, and its question
        start = question = None
        for place, message in enumerate(messages):
            self._starts.append(start)
            if message["role"] == "user":
                question = place
            elif message["role"] == "assistant" and question is not None:
                start = question, place

    def ending_at(self, place: int) -> list[Message]:
        """The system prompt, the last question that was answered, its last answer, and all up to this message."""
        if (start := self._starts[place]) is None:
            return list(self._messages[: place + 1])
        question, answer = start
        return [*self._instructions, self._messages[question], *self._messages[answer : place + 1]]
