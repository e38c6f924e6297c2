"""A conversation → the texts that teach its answers, each split into what is read and what the assistant writes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlhf.chat.markup import CUT, shared_start
from rlhf.chat.messages import INSTRUCTING_ROLES, REASONING_KEYS, Excerpts
from rlhf.chat.renderer import Conversation
from rlhf.episode import Message
from rlhf.errors import UsageError

FEW_TURNS = 3  # up to so many, it is as quick to render all that comes before each


class Turn(NamedTuple):
    place: int  # of the assistant's message
    context: str  # what is read before it
    answer: str  # with what ends the turn
    continues: bool = False  # the context is only what follows the turn before, in the same text


def answer_places(messages: Sequence[Message]) -> list[int]:
    """A greeting that comes before any question answers nothing."""
    roles = [message["role"] for message in messages]
    first = next((place for place, role in enumerate(roles) if role not in (*INSTRUCTING_ROLES, "assistant")), None)
    return [] if first is None else [place for place in range(first, len(roles)) if roles[place] == "assistant"]


def is_trained(message: Message) -> bool:
    says_something = message["content"].strip() or any(map(message.get, ("tool_calls", *REASONING_KEYS)))
    return bool(says_something) and message.get("weight") != 0


def turns(conversation: Conversation, last: int) -> Iterator[Turn]:
    """Of the answers up to this place. Each stands as the template writes it while it is the last.

    Where a template rewrites the earlier turns, that takes a text of its own.
    """
    messages = conversation.messages
    places = [place for place in answer_places(messages) if place <= last]
    if len(places) > FEW_TURNS and (joined := _as_one_text(conversation, places)):
        yield from joined
        return
    text = ""
    for place in (place for place in places if is_trained(messages[place])):
        context, answer = _last_turn(conversation, messages[: place + 1])
        continues = bool(text) and context.startswith(text)
        yield Turn(place, context[len(text) :] if continues else context, answer, continues)
        text = context + answer


def _as_one_text(conversation: Conversation, places: Sequence[int]) -> list[Turn] | None:
    """In linear time: each turn is rendered in a short excerpt. None unless the pieces add up to the whole."""
    messages, excerpts = conversation.messages, Excerpts(conversation.messages)
    found = [Turn(places[0], *_last_turn(conversation, messages[: places[0] + 1]))]
    for place in places[1:]:
        excerpt = excerpts.ending_at(place)
        try:
            earlier = "".join(_last_turn(conversation, excerpt[: found[-1].place - place]))
            context, answer = _last_turn(conversation, excerpt)
        except UsageError:  # a template may refuse an excerpt, and take the whole
            return None
        if not context.startswith(earlier):
            return None
        found.append(Turn(place, context[len(earlier) :], answer, continues=True))
    whole = "".join(_last_turn(conversation, messages[: places[-1] + 1]))
    return found if "".join(turn.context + turn.answer for turn in found) == whole else None


def _last_turn(conversation: Conversation, messages: Sequence[Message]) -> tuple[str, str]:
    """The context, and the answer."""
    prompt = conversation.render(messages[:-1], add_generation_prompt=True)
    whole = conversation.render(messages)
    if whole.startswith(prompt):
        return prompt, _ended(conversation, whole[len(prompt) :], messages[-1])
    # They differ, as by a reasoning block that only the prompt opens. The answer begins where they part after the
    # message before it, which is found by a stand-in.
    *earlier, before, answer = messages
    marked = [*earlier, before | {"content": CUT + CUT}, answer]
    _, in_prompt, opening = conversation.render(marked[:-1], add_generation_prompt=True).rpartition(CUT + CUT)
    _, in_whole, rest = conversation.render(marked).rpartition(CUT + CUT)
    if not (in_prompt and in_whole and prompt.endswith(opening) and whole.endswith(rest)):
        opening, rest = prompt, whole
    # Some of Mistral's write the system prompt only while the last question is unanswered.
    instructions = [message["content"].strip() for message in earlier if message["role"] in INSTRUCTING_ROLES]
    loses_instructions = any(text in prompt and text not in whole for text in instructions)
    past = prompt.removesuffix(opening) if loses_instructions else whole.removesuffix(rest)
    shared = shared_start(opening, rest)
    return past + shared, _ended(conversation, rest[len(shared) :], answer)


def _ended(conversation: Conversation, answer: str, message: Message) -> str:
    """Up to the token at which the policy stops. Where the template has none, that is the EOS."""
    syntax = conversation.renderer.syntax
    end = syntax.end_of_call if "tool_calls" in message else syntax.end
    if end.stop is None:
        return answer + syntax.template.tokenizer.eos_token
    return answer.removesuffix(end.trailing) + end.missing
