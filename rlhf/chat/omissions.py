"""Refuses a row if the chat template would silently leave out a part of it.

Each text is replaced by a numbered placeholder, which is then looked for in what the template writes. The result
depends only on the row's shape, so each shape is checked once.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rlhf.chat.messages import INSTRUCTING_ROLES, Excerpts, with_arguments
from rlhf.chat.renderer import Conversation
from rlhf.episode import Message

PLACEHOLDER = re.compile(r"QZ(\d+)QZ")
MAX_CACHED_SHAPES = 2**16


class Part(NamedTuple):
    """One text of a message that a placeholder has replaced."""

    message_index: int
    name: str  # what an error calls it
    is_reasoning: bool = False


def refuse_omissions(conversation: Conversation, trained: Collection[int] = (), is_read_whole: bool = False) -> None:
    """Raises `RowRefused` if the template leaves out a text, a tool call or the tools.

    `trained` are the indices of the answers whose reasoning must be written too. Templates drop other reasoning on
    purpose. `is_read_whole` is for a reward model. A policy also reads all but the last answer, as its prompt.
    """
    renderer = conversation.renderer
    marks = re.compile(f"({'|'.join(map(re.escape, renderer.reasoning_marks))})")
    parts: list[Part] = []
    messages = [
        _with_placeholders(message, message_index, marks, parts)
        for message_index, message in enumerate(conversation.messages)
    ]
    switches = {name: bool(value) for name, value in conversation.options.items()}
    outline = [(message["role"], message["content"]) for message in messages]
    shape = hash((*outline, *parts, *switches.items(), *trained, is_read_whole))
    if shape in renderer.complete_shapes:
        return
    rendered = _rendered_parts(conversation, messages)
    if len(messages) > 1 and messages[-1]["role"] == "assistant" and not is_read_whole:
        rendered |= _rendered_parts(conversation, messages[:-1])
    excerpts = Excerpts(messages)
    for number, part in enumerate(parts):
        if number in rendered or (part.is_reasoning and part.message_index not in trained):
            continue
        # A template may shorten earlier turns, provided that it wrote the message while that was the newest.
        role = messages[part.message_index]["role"]
        if role in INSTRUCTING_ROLES or number not in _rendered_parts(
            conversation, excerpts.ending_at(part.message_index)
        ):
            raise conversation.refusal(
                f"the chat template leaves out {part.name} of message {part.message_index + 1}, "
                f"whose role is '{role}'. Set chat_template to one that writes it, or take it out of the row"
                + (". Naming the answer_column leaves out a column of reasoning" if part.is_reasoning else "")
            )
    if conversation.options.get("tools") and not writes_tools(conversation, messages):
        raise conversation.refusal(
            "the chat template leaves out the tools. Set chat_template to one that writes them, or remove them"
        )
    if len(renderer.complete_shapes) < MAX_CACHED_SHAPES:
        renderer.complete_shapes.add(shape)


def writes_tools(conversation: Conversation, messages: Sequence[Message]) -> bool:
    """Whether the template's output changes when the tools are taken away."""
    end = next((number for number, message in enumerate(messages, 1) if message["role"] == "user"), len(messages))
    opening = messages[:end]
    return conversation.render(opening, True) != conversation.render(opening, True, tools=None)


def _rendered_parts(conversation: Conversation, messages: Sequence[Message]) -> set[int]:
    """The numbers of the placeholders that the template writes."""
    text = conversation.render(messages, add_generation_prompt=messages[-1]["role"] != "assistant")
    return set(map(int, PLACEHOLDER.findall(text)))


def _with_placeholders(message: Message, message_index: int, marks: re.Pattern[str], parts: list[Part]) -> Message:
    """Copies the message with a placeholder for each text, and appends what each one stands for to `parts`."""

    def placeholder(name: str, is_reasoning: bool = False) -> str:
        parts.append(Part(message_index, name, is_reasoning))
        return f"QZ{len(parts) - 1}QZ"

    # The split puts the reasoning marks at the odd indices. They and blank texts stay as they are.
    *earlier, last = marks.split(message["content"]) if message["role"] == "assistant" else [message["content"]]
    pieces = [
        piece if index % 2 or not piece.strip() else placeholder("the reasoning", is_reasoning=True)
        for index, piece in enumerate(earlier)
    ]
    replaced = message | {"content": "".join(pieces) + (placeholder("the text") if last.strip() else last)}
    if "reasoning_content" in message:
        replaced["reasoning_content"] = placeholder("the reasoning", is_reasoning=True)
    if "tool_calls" in message:
        replaced["tool_calls"] = [
            with_arguments(call, {"a": placeholder(f"tool call {number}")})
            for number, call in enumerate(message["tool_calls"], 1)
        ]
    return replaced
