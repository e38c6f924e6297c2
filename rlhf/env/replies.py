"""This encodes a reply to the policy as token ids to append. What came before it is never encoded again."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from rlhf.chat.markup import CUT, common_prefix
from rlhf.chat.messages import as_messages, call_message
from rlhf.chat.omissions import refuse_omissions
from rlhf.chat.renderer import Conversation
from rlhf.chat.template import QUESTION
from rlhf.data.conversations import as_transcript, observation_of
from rlhf.data.files import MAX_ROW_CHARACTERS
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Message, Observation, Prompt

STAND_IN = f"QZ{CUT[::-1]}QZ"  # stands for the policy's turn. No reply can hold this text
CHUNK_LENGTH = 8192  # characters of a long reply that are tokenised at a time


def reply_of(value: Any) -> Observation:
    """An environment's observation, checked. It may be longer than a row of data, since a connector may yet cut it."""
    long_texts: dict[str, str] = {}  # by their stand-ins

    def set_aside(inner: Any) -> Any:
        if isinstance(inner, Mapping):
            return {key: set_aside(item) if key == "content" else item for key, item in inner.items()}
        if isinstance(inner, list):
            return [set_aside(item) for item in inner]
        if isinstance(inner, str) and len(inner) > MAX_ROW_CHARACTERS:
            stand_in = f"{STAND_IN}{len(long_texts)}"
            long_texts[stand_in] = inner.encode(errors="replace").decode()
            return stand_in
        return inner

    checked = observation_of(set_aside(value))
    if isinstance(checked, str):
        return long_texts.get(checked, checked)
    return [message | {"content": long_texts.get(message["content"], message["content"])} for message in checked]


class ReplyEncoder:
    """The template is shown the reply after a stand-in answer, so it has no earlier turn of ours to rewrite."""

    def __init__(self, encoder: PromptEncoder, stop_ids: Collection[int]) -> None:
        self.encoder = encoder
        self.markup = encoder.markup
        self.stop_ids = stop_ids
        self._encode = partial(self.markup.encode, after="\n")  # a reply is never the beginning of a text

    def is_far_over(self, reply: Observation, room: int) -> bool:
        """Whether it has many more tokens than `room`. No more of it is read than it takes to tell."""
        text = "".join(message["content"] for message in as_messages(reply))
        tokens = 0
        for end in range(CHUNK_LENGTH, len(text), CHUNK_LENGTH):
            tokens += len(self.markup.encode(text[end - CHUNK_LENGTH : end]))
            if tokens > 2 * room:  # a cut between two chunks adds a few
                return True
        return False

    def encode(self, reply: Prompt, turn: Sequence[int]) -> list[int]:
        """The ids close the policy's `turn`, unless that has closed itself, give the reply, and open the next turn."""
        messages = as_messages(reply.content)
        if not self.encoder.chat:
            if isinstance(reply.content, str):
                return self._encode(self.markup.escaped(reply.content))
            self.encoder.refuse_structure(messages, reply.origin)
            return self._encode(as_transcript(self.markup.escaped(messages)))
        renderer = self.encoder.renderer
        answers_calls = messages[0]["role"] == "tool" and renderer.template.writes_calls
        answer: Message = {"role": "assistant", "content": STAND_IN}
        if answers_calls:
            names = [message.get("name", "") for message in messages if message["role"] == "tool"]
            answer = call_message([(name, {"a": STAND_IN}) for name in names])
        conversation = renderer.conversation([QUESTION, answer, *messages], reply.columns, reply.origin)
        refuse_omissions(conversation)
        return self._after_calls(conversation, turn[-1]) if answers_calls else self._after_answer(conversation, turn)

    def _after_answer(self, conversation: Conversation, turn: Sequence[int]) -> list[int]:
        # Some templates repeat the tools before the last question.
        text = conversation.render(conversation.messages, True, tools=None).partition(STAND_IN)[2]
        if not text:
            raise conversation.refusal("the chat template leaves out the assistant's earlier turn. Set chat_template")
        syntax = conversation.renderer.syntax
        last_action = turn[-1]
        if syntax.end.stop is None and syntax.closing.strip():  # the turn ends with ordinary text
            answer = self.markup.tokenizer.decode(list(turn), skip_special_tokens=True)
            if answer.endswith(syntax.closing):
                text = text.removeprefix(syntax.closing)
        ids = self._encode(text)
        if last_action in self.stop_ids and last_action in ids:
            end = ids.index(last_action)
            before_end = self.markup.tokenizer.decode(ids[:end])
            if not before_end.strip() or before_end in syntax.closing:
                return ids[end + 1 :]
        return ids

    def _after_calls(self, conversation: Conversation, last_action: int) -> list[int]:
        closing = conversation.render(conversation.messages[:2]).rpartition(STAND_IN)[2]
        text = conversation.render(conversation.messages, True).rpartition(STAND_IN)[2]
        # The policy has written the end of its call itself. That is all before the token that stops it.
        ids = self._encode(text)
        stop = next((position for position, id in enumerate(ids) if id in self.stop_ids), None)
        if stop is not None and stop <= len(self._encode(closing)):
            return ids[stop + 1 :] if ids[stop] == last_action else ids[stop:]
        return self._encode(text[len(common_prefix(closing, text)) :])
