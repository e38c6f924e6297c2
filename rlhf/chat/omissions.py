"""Refusing a row of which the template would leave something out.

Each text is replaced by a numbered stand-in, and looked for in what the template writes. The result depends only on
the row's shape, so each shape is tried once.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rlhf.chat.messages import INSTRUCTING_ROLES, Excerpts, with_arguments
from rlhf.chat.renderer import Conversation
from rlhf.episode import Message

STAND_IN = re.compile(r"QZ(\d+)QZ")
SHAPES_KEPT = 2**16


class Part(NamedTuple):
    place: int  # of its message
    name: str
    is_reasoning: bool = False


def refuse_omissions(conversation: Conversation, trained: Collection[int] = (), is_read_whole: bool = False) -> None:
    """`trained` are the places of the answers whose reasoning counts too. Templates drop any other on purpose.

    A reward model `is_read_whole`. A policy reads all but the last answer as its prompt.
    """
    renderer = conversation.renderer
    marks = re.compile(f"({'|'.join(map(re.escape, renderer.reasoning_marks))})")
    parts: list[Part] = []
    messages = [_with_stand_ins(message, place, marks, parts) for place, message in enumerate(conversation.messages)]
    switches = {name: value if isinstance(value, bool) else bool(value) for name, value in conversation.options.items()}
    outline = [(message["role"], message["content"]) for message in messages]
    shape = hash((*outline, *parts, *switches.items(), *trained, is_read_whole))
    if shape in renderer.complete_shapes:
        return
    written = _written(conversation, messages)
    if len(messages) > 1 and messages[-1]["role"] == "assistant" and not is_read_whole:
        written |= _written(conversation, messages[:-1])
    excerpts = Excerpts(messages)
    for number, part in enumerate(parts):
        if number in written or (part.is_reasoning and part.place not in trained):
            continue
        # A template may shorten the past. It must have written that message while it was the newest.
        role = messages[part.place]["role"]
        if role in INSTRUCTING_ROLES or number not in _written(conversation, excerpts.ending_at(part.place)):
            raise conversation.refusal(
                f"the chat template leaves out {part.name} of message {part.place + 1}, whose role is '{role}'. "
                "Set chat_template to one that writes it, or take it out of the row"
                + (". Naming the answer_column leaves out a column of reasoning" if part.is_reasoning else "")
            )
    if conversation.options.get("tools") and not writes_tools(conversation, messages):
        raise conversation.refusal(
            "the chat template leaves out the tools. Set chat_template to one that writes them, or remove them"
        )
    if len(renderer.complete_shapes) < SHAPES_KEPT:
        renderer.complete_shapes.add(shape)


def writes_tools(conversation: Conversation, messages: Sequence[Message]) -> bool:
    first = next((place for place, message in enumerate(messages, 1) if message["role"] == "user"), len(messages))
    return conversation.render(messages[:first], True) != conversation.render(messages[:first], True, tools=None)


def _written(conversation: Conversation, messages: Sequence[Message]) -> set[int]:
    text = conversation.render(messages, add_generation_prompt=messages[-1]["role"] != "assistant")
    return set(map(int, STAND_IN.findall(text)))


def _with_stand_ins(message: Message, place: int, marks: re.Pattern[str], parts: list[Part]) -> Message:
    """Adds what it has replaced to `parts`."""

    def stand_in(name: str, is_reasoning: bool = False) -> str:
        parts.append(Part(place, name, is_reasoning))
        return f"QZ{len(parts) - 1}QZ"

    def call_with_stand_in(number: int, call: Mapping[str, Any]) -> dict[str, Any]:
        return with_arguments(call, {"a": stand_in(f"tool call {number}")})

    *earlier, last = marks.split(message["content"]) if message["role"] == "assistant" else [message["content"]]
    pieces = [
        piece if index % 2 or not piece.strip() else stand_in("the reasoning", is_reasoning=True)
        for index, piece in enumerate(earlier)
    ]
    replaced = message | {"content": "".join(pieces) + (stand_in("the text") if last.strip() else last)}
    if "reasoning_content" in message:
        replaced["reasoning_content"] = stand_in("the reasoning", is_reasoning=True)
    if "tool_calls" in message:
        replaced["tool_calls"] = [call_with_stand_in(*each) for each in enumerate(message["tool_calls"], 1)]
    return replaced
