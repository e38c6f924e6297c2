"""Builds and normalises chat messages, in the one form that this package uses whatever the template."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlhf.episode import Message, Observation

INSTRUCTING_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one of them
THINK = ("<think>", "</think>")


class BadMessage(ValueError):
    """A message is malformed. The caller knows which row it is in, and adds that to the error."""


def as_messages(content: Observation, role: str = "user") -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def with_system_prompt(content: Observation, system_prompt: str | None) -> Observation:
    """Adds the system prompt, unless the content has one of its own."""
    if system_prompt is None or any(message["role"] in INSTRUCTING_ROLES for message in as_messages(content)):
        return content
    return [{"role": "system", "content": system_prompt}, *as_messages(content)]


def with_answer(prompt: Observation, answer: Observation) -> list[Message]:
    """Appends the answer. If the prompt ends with a prefill, the answer continues that message."""
    *earlier, last = as_messages(prompt)
    if last["role"] == "assistant" and isinstance(answer, str):
        return [*earlier, last | {"content": last["content"] + answer}]
    return [*earlier, last, *as_messages(answer, "assistant")]


def call_message(calls: Sequence[tuple[str, dict[str, Any]]], content: str = "") -> Message:
    """An assistant's message that calls tools. Mistral's templates insist on ids of nine letters or digits."""
    tool_calls = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


def result_message(number: int, name: str, text: str) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05}", "content": text}


def normalised(message: Message) -> Message:
    """Puts any reasoning under `reasoning_content`, and parses each tool call's arguments into a mapping."""
    if len(message) == 2:  # only a role and a content
        return message
    result = {key: value for key, value in message.items() if key not in (*REASONING_KEYS, "tool_calls")}
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        if not isinstance(reasoning, str):
            raise BadMessage(f"a message's reasoning is {reasoning!r:.60}. Make it text")
        tagged = re.fullmatch(r"\s*<think>\n?(.*?)\n?</think>\s*", reasoning, re.DOTALL)  # the template adds its own
        result["reasoning_content"] = tagged[1] if tagged else reasoning
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [_normalised_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return result


def _normalised_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadMessage(f"the tool call {call!r:.80} names no function. Give it a 'name' and 'arguments'")
    arguments = function.get("arguments", function.get("parameters")) or {}
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise BadMessage(f"the arguments of the tool call {function!r:.100} are no JSON object. Fix them")
    other_keys = {key: value for key, value in call.items() if key not in ("name", "arguments", "parameters")}
    return other_keys | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def with_arguments(call: Mapping[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": call["function"] | {"arguments": arguments}}


def as_plain_text(message: Message) -> str:
    """The message's reasoning, content and tool calls as one text, for a model whose template cannot write them."""
    message = normalised(message)
    reasoning = message.get("reasoning_content")
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [reasoning and reasoning.join(THINK), message["content"], *calls]))


class Excerpts:
    """Makes short conversations that end as a long one does at some message, so that each is cheap to render."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages
        first_turn = next((index for index, m in enumerate(messages) if m["role"] not in INSTRUCTING_ROLES), 0)
        self._instructions = list(messages[:first_turn])
        # For each message, the indices of the last answered question before it, and of that question's last answer.
        self._starts: list[tuple[int, int] | None] = []
        start = question = None
        for index, message in enumerate(messages):
            self._starts.append(start)
            if message["role"] == "user":
                question = index
            elif message["role"] == "assistant" and question is not None:
                start = question, index

    def ending_at(self, index: int) -> list[Message]:
        """The system prompt, the last answered question, and everything from its last answer up to this message."""
        start = self._starts[index]
        if start is None:
            return list(self._messages[: index + 1])
        question, answer = start
        return [*self._instructions, self._messages[question], *self._messages[answer : index + 1]]
