"""Splits a conversation into turns for SFT: the context that is read, and the answer that is trained."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rlhf.chat.markup import CUT, common_prefix
from rlhf.chat.messages import INSTRUCTING_ROLES, REASONING_KEYS, Excerpts
from rlhf.chat.renderer import Conversation
from rlhf.episode import Message
from rlhf.errors import UsageError

FEW_TURNS = 3  # up to this many, rendering each turn's whole prefix is as fast as rendering excerpts


class RenderedTurn(NamedTuple):
    """One rendered answer, and the text before it."""

    place: int  # the index of the assistant's message
    context: str  # read, but not trained
    answer: str  # includes the end-of-turn marker
    continues: bool = False  # this turn extends the previous turn's text, so `context` is only what is new


def answer_indices(messages: Sequence[Message]) -> list[int]:
    """The indices of the assistant's answers. A greeting that comes before any question is not one."""
    roles = [message["role"] for message in messages]
    first = next((index for index, role in enumerate(roles) if role not in (*INSTRUCTING_ROLES, "assistant")), None)
    return [] if first is None else [index for index in range(first, len(roles)) if roles[index] == "assistant"]


def is_trained(message: Message) -> bool:
    has_content = message["content"].strip() or any(map(message.get, ("tool_calls", *REASONING_KEYS)))
    return bool(has_content) and message.get("weight") != 0


def turns(conversation: Conversation, trained: Collection[int]) -> Iterator[RenderedTurn]:
    """Yields at least the answers with these indices, each as the template writes it while it is the newest message.

    Where a template rewrites earlier turns, an answer begins a new training text.
    """
    messages = conversation.messages
    last = max(trained)
    indices = [index for index in answer_indices(messages) if index <= last]
    if len(indices) > FEW_TURNS and (joined := _as_one_text(conversation, indices)):
        yield from joined
        return
    text = ""
    for index in indices:
        if index not in trained:
            continue
        context, answer = _last_turn(conversation, messages[: index + 1])
        continues = bool(text) and context.startswith(text)
        yield RenderedTurn(index, context[len(text) :] if continues else context, answer, continues)
        text = context + answer


def _as_one_text(conversation: Conversation, indices: Sequence[int]) -> list[RenderedTurn] | None:
    """Renders each turn in a short excerpt, which takes linear time. None unless the pieces add up to the whole."""
    messages = conversation.messages
    excerpts = Excerpts(messages)
    pieces = [RenderedTurn(indices[0], *_last_turn(conversation, messages[: indices[0] + 1]))]
    for index in indices[1:]:
        excerpt = excerpts.ending_at(index)
        try:
            earlier = "".join(_last_turn(conversation, excerpt[: pieces[-1].place - index]))
            context, answer = _last_turn(conversation, excerpt)
        except UsageError:  # a template may refuse an excerpt, and still accept the whole
            return None
        if not context.startswith(earlier):
            return None
        pieces.append(RenderedTurn(index, context[len(earlier) :], answer, continues=True))
    whole = "".join(_last_turn(conversation, messages[: indices[-1] + 1]))
    return pieces if "".join(turn.context + turn.answer for turn in pieces) == whole else None


def _last_turn(conversation: Conversation, messages: Sequence[Message]) -> tuple[str, str]:
    """Renders the messages, and splits the text into the context and the last answer."""
    prompt = conversation.render(messages[:-1], add_generation_prompt=True)
    whole = conversation.render(messages)
    if whole.startswith(prompt):
        return prompt, _ended(conversation, whole[len(prompt) :], messages[-1])
    # The prompt is no prefix of the whole, for example because only the prompt opens a reasoning block. The answer
    # then begins where the two diverge after the previous message, which is found by a placeholder.
    *earlier, before, answer = messages
    marked = [*earlier, before | {"content": CUT + CUT}, answer]
    _, in_prompt, opening = conversation.render(marked[:-1], add_generation_prompt=True).rpartition(CUT + CUT)
    _, in_whole, rest = conversation.render(marked).rpartition(CUT + CUT)
    if not (in_prompt and in_whole and prompt.endswith(opening) and whole.endswith(rest)):
        opening = prompt
        rest = whole
    # Some of Mistral's templates write the system prompt only while the last question is unanswered.
    instructions = [message["content"].strip() for message in earlier if message["role"] in INSTRUCTING_ROLES]
    loses_instructions = any(text in prompt and text not in whole for text in instructions)
    past = prompt.removesuffix(opening) if loses_instructions else whole.removesuffix(rest)
    shared = common_prefix(opening, rest)
    return past + shared, _ended(conversation, rest[len(shared) :], answer)


def _ended(conversation: Conversation, answer: str, message: Message) -> str:
    """Ends the answer with the token at which the policy stops. If the template has none, that is the EOS."""
    syntax = conversation.renderer.syntax
    end = syntax.end_of_call if "tool_calls" in message else syntax.end
    if end.stop is None:
        return answer + syntax.template.tokenizer.eos_token
    return answer.removesuffix(end.trailing) + end.missing
