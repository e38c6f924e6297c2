"""What is said to the policy between two turns → the token ids to append. What went before is never encoded again."""

from collections.abc import Collection, Sequence

from rlhf.chat.markup import CUT, shared_start
from rlhf.chat.messages import as_messages, call_message
from rlhf.chat.omissions import refuse_omissions
from rlhf.chat.renderer import Conversation
from rlhf.chat.template import QUESTION
from rlhf.data.conversations import as_transcript
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Message, Prompt

STAND_IN = f"QZ{CUT[::-1]}QZ"  # for what the policy said. No reply can hold it


class ReplyEncoder:
    """The template is shown the reply after a stand-in answer, so it has no earlier turn of ours to rewrite."""

    def __init__(self, encoder: PromptEncoder, stop_ids: Collection[int]) -> None:
        self.encoder = encoder
        self.markup = encoder.markup
        self.stop_ids = stop_ids

    def encode(self, reply: Prompt, turn: Sequence[int]) -> list[int]:
        """It closes the policy's `turn`, unless that has closed itself, and opens the next."""
        if isinstance(reply.content, str) and not self.encoder.chat:
            return self._ids(self.markup.quoted(reply.content))
        messages = as_messages(reply.content)
        if not self.encoder.chat:
            self.encoder.refuse_structure(messages, reply.origin)
            return self._ids(as_transcript(self.markup.quoted(messages)))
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
        return self._ids(text[len(shared_start(closing, text)) :])

    def _ids(self, text: str) -> list[int]:
        return self.markup.encode(text, after="\n")
