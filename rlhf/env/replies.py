"""What is said to the policy between two turns → the token ids to append. What went before is never encoded again."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from rlhf.data.conversations import as_transcript
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Message, Observation

QUESTION: Message = {"role": "user", "content": "a"}
MARK = "QZmarkQZ"


def shared_start(one: str, other: str) -> str:
    return one[: len(list(takewhile(bool, map(str.__eq__, one, other))))]


def call_message(calls: Sequence[tuple[str, dict[str, Any]]], content: str = "") -> Message:
    """Mistral's templates insist on an id of nine letters or digits."""
    described = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": described}


def result_message(number: int, name: str, text: str) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05}", "content": text}


class ReplyEncoder:
    """The template is shown the reply after a stand-in answer, so it has no earlier turn of ours to rewrite."""

    def __init__(self, encoder: PromptEncoder, stop_ids: Collection[int]) -> None:
        self.encoder, self.tokenizer, self.stop_ids = encoder, encoder.tokenizer, stop_ids
        self._special = sorted(encoder.special_tokens(), key=len, reverse=True)
        self._any_special = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    def encode(self, reply: Observation, last_action: int) -> list[int]:
        """It closes the policy's turn, unless `last_action` has, and opens the next."""
        if isinstance(reply, str) and not self.encoder.chat:
            return self._ids(self._escaped(reply))
        messages = [QUESTION | {"content": reply}] if isinstance(reply, str) else reply
        messages = [
            {key: self._escaped(value) if isinstance(value, str) else value for key, value in message.items()}
            for message in messages
        ]
        if not self.encoder.chat:
            return self._ids(as_transcript(messages))
        if messages[0]["role"] == "tool" and self._writes_calls:
            return self._after_calls(messages, last_action)
        # Some templates repeat the tools before the last question.
        text = self.encoder.render([QUESTION, {"role": "assistant", "content": MARK}, *messages], True, tools=None)
        if not (reply_text := text.partition(MARK)[2]):
            raise TemplateError("it leaves out the assistant's earlier turn")
        ids = self._ids(reply_text)
        if last_action in self.stop_ids and last_action in ids:
            closing = ids.index(last_action)
            return ids if self.tokenizer.decode(ids[:closing]).strip() else ids[closing + 1 :]
        return ids

    @cached_property
    def _writes_calls(self) -> bool:
        return MARK in self.encoder.render([QUESTION, call_message([("a", {"a": MARK})])], False)

    def _after_calls(self, results: list[Message], last_action: int) -> list[int]:
        names = [message.get("name", "") for message in results if message["role"] == "tool"]
        asked = [QUESTION, call_message([(name, {"a": MARK}) for name in names])]
        closing, text = (
            self.encoder.render(messages, messages is not asked).split(MARK, len(names))[-1]
            for messages in (asked, asked + results)
        )
        # The policy has written the end of its call itself. That is all before the token that stops it.
        ids = self._ids(text)
        stop = next((place for place, id in enumerate(ids) if id in self.stop_ids), None)
        if stop is not None and stop <= len(self._ids(closing)):
            return ids[stop + (ids[stop] == last_action) :]
        return self._ids(text[len(shared_start(closing, text)) :])

    def _escaped(self, text: str) -> str:
        """A reply may quote the model, or a web page. A special token's name in it is text, and opens no turn."""
        return self._any_special.sub(lambda found: f"QZspecial{self._special.index(found[0])}QZ", text)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = []
        for place, piece in enumerate(re.split(r"QZspecial(\d{1,6})QZ", text)):
            is_name = place % 2 == 1 and int(piece) < len(self._special)
            # Encoded alone, a SentencePiece continuation would gain a space.
            own = self._special[int(piece)] if is_name else piece
            alone, anchor, anchored = self.tokenizer(
                [own, "\n", "\n" + own], add_special_tokens=False, split_special_tokens=is_name, verbose=False
            )["input_ids"]
            ids += anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone
        return ids
