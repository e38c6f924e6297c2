"""What is said to the policy between two turns → the token ids to append. What went before is never encoded again."""

from collections.abc import Collection, Mapping, Sequence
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

STAND_IN = f"QZ{CUT[::-1]}QZ"  # for what the policy said. No reply can hold it
PIECE = 8192  # characters of a long reply that are tokenised at a time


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

    def is_far_over(self, reply: Observation, room: int) -> bool:
        """Whether it has many more tokens than `room`. No more of it is read than it takes to tell."""
        text = "".join(message["content"] for message in as_messages(reply))
        tokens = 0
        for end in range(PIECE, len(text), PIECE):
            tokens += len(self.markup.encode(text[end - PIECE : end]))
            if tokens > 2 * room:  # a cut between two pieces adds a few
                return True
        return False

    def encode(self, reply: Prompt, turn: Sequence[int]) -> list[int]:
        """It closes the policy's `turn`, unless that has closed itself, and opens the next."""
        if isinstance(reply.content, str) and not self.encoder.chat:
            return self._ids(self.markup.escaped(reply.content))
        messages = as_messages(reply.content)
        if not self.encoder.chat:
            self.encoder.refuse_structure(messages, reply.origin)
            return self._ids(as_transcript(self.markup.escaped(messages)))
        renderer = self.encoder.renderer
        answers_calls = messages[0]["role"] == "tool" and renderer.template.writes_calls
        said: Message = {"role": "assistant", "content": STAND_IN}
        if answers_calls:
            names = [message.get("name", "") for message in messages if message["role"] == "tool"]
            said = call_message([(name, {"a": STAND_IN}) for name in names])
        conversation = renderer.conversation([QUESTION, said, *messages], reply.columns, reply.origin)
        refuse_omissions(conversation)
        return self._after_calls(conversation, turn[-1]) if answers_calls else self._after_answer(conversation, turn)

    def _after_answer(self, conversation: Conversation, turn: Sequence[int]) -> list[int]:
        # Some templates repeat the tools before the last question.
        text = conversation.render(conversation.messages, True, tools=None).partition(STAND_IN)[2]
        if not text:
            raise conversation.refusal("the chat template leaves out the assistant's earlier turn. Set chat_template")
        syntax, last_action = conversation.renderer.syntax, turn[-1]
        if syntax.end.stop is None and syntax.closing.strip():  # the turn ends with ordinary text
            said = self.markup.tokenizer.decode(list(turn), skip_special_tokens=True)
            text = text.removeprefix(syntax.closing) if said.endswith(syntax.closing) else text
        ids = self._ids(text)
        if last_action in self.stop_ids and last_action in ids:
            end = ids.index(last_action)
            before_end = self.markup.tokenizer.decode(ids[:end])
            if not before_end.strip() or before_end in syntax.closing:
                return ids[end + 1 :]
        return ids

    def _after_calls(self, conversation: Conversation, last_action: int) -> list[int]:
        asked = conversation.messages[:2]
        closing = conversation.render(asked).rpartition(STAND_IN)[2]
        text = conversation.render(conversation.messages, True).rpartition(STAND_IN)[2]
        # The policy has written the end of its call itself. That is all before the token that stops it.
        ids = self._ids(text)
        stop = next((place for place, id in enumerate(ids) if id in self.stop_ids), None)
        if stop is not None and stop <= len(self._ids(closing)):
            return ids[stop + (ids[stop] == last_action) :]
        return self._ids(text[len(common_prefix(closing, text)) :])

    def _ids(self, text: str) -> list[int]:
        return self.markup.encode(text, after="\n")
