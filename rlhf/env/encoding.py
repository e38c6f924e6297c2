"""A prompt → the token ids that the policy reads."""

from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from rlhf.data.conversations import as_transcript
from rlhf.env.settings import FormatSettings
from rlhf.episode import Message, Prompt
from rlhf.errors import UsageError
from rlhf.pretrained import leading_special_ids
from rlhf.settings import as_list


class PromptEncoder:
    def __init__(self, tokenizer: Any, settings: FormatSettings) -> None:
        if settings.prompt_format == "chat" and not tokenizer.chat_template:
            raise UsageError("prompt_format is 'chat', but the tokenizer has no chat template. Set it to 'text'.")
        self.tokenizer, self.settings = tokenizer, settings
        self.chat = settings.prompt_format != "text" and bool(tokenizer.chat_template)
        self.bos = leading_special_ids(tokenizer)

    def encode(self, prompt: Prompt) -> list[int]:
        if self.chat:
            return self._chat_ids(self._messages(prompt), prompt)
        # Not the tokenizer's own special tokens: some close the text with an EOS, and some would add a second BOS.
        ids = self._ids(self._text(prompt))
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def encode_ending(self, prompt: Prompt, limit: int) -> list[int]:
        """At most `limit` ids of the end of a prompt. The BOS, system messages and chat markup stay whole."""
        if self.chat:
            messages = self._messages(prompt)
            while (excess := len(ids := self._chat_ids(messages, prompt)) - limit) > 0:
                turns = [index for index, message in enumerate(messages) if message["role"] != "system"]
                exchanges = [index for index in turns[1:] if messages[index]["role"] == "user"]
                last = self._ids(messages[-1]["content"])
                shorter = self.tokenizer.decode(last[excess:]).lstrip("\ufffd")
                if exchanges:
                    messages = [m for index, m in enumerate(messages) if index >= exchanges[0] or index not in turns]
                elif 0 < len(shorter) < len(messages[-1]["content"]):
                    messages = [*messages[:-1], messages[-1] | {"content": shorter}]
                else:
                    break
            else:
                return ids
        elif limit > len(self.bos):
            return self.bos + self.encode(prompt)[len(self.bos) - limit :]
        raise UsageError(f"{prompt.origin}: nothing of the prompt is left in {limit} tokens. Raise max_prompt_tokens.")

    def encode_answer(self, prompt: Prompt, answer: Message) -> list[int]:
        """What a policy that has read `encode(prompt)` must sample to give this answer, and then stop."""
        text, end = answer["content"], self.end_of_answer_id()
        if self.chat:
            messages = self._messages(prompt)
            before, whole = self._checked(messages, True, prompt), self._checked([*messages, answer], False, prompt)
            text = whole[len(before) :] if whole.startswith(before) else text
        else:
            before = self._text(prompt)
            text = f" {text}" if before.endswith("\n\nAssistant:") and not text[:1].isspace() else text
        # Encoded alone, a SentencePiece continuation would gain a space. Together, a token may span the joint.
        context, together = self._ids(before), self._ids(before + text)
        ids = together[len(context) :] if together[: len(context)] == context else self._ids(text)
        return [*ids[: ids.index(end) if end in ids else None], *as_list(end)]

    def end_of_answer_id(self) -> int | None:
        return self.tokenizer.eos_token_id if (id := self.end_of_turn_id) is None else id

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The special token that closes an answer. Base models often leave it out of their stop tokens."""
        if not self.chat:
            return None
        marker = "the-answer"
        try:
            text = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": marker}], False)
        except TemplateError:
            return None
        following = self._ids(text.partition(marker)[2].lstrip())
        return following[0] if following and following[0] in self.special_tokens().values() else None

    def special_tokens(self) -> dict[str, int]:
        return {token.content: id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def _text(self, prompt: Prompt) -> str:
        if isinstance(content := prompt.content, str):
            return content
        return content[0]["content"] if [message["role"] for message in content] == ["user"] else as_transcript(content)

    def _messages(self, prompt: Prompt) -> list[Message]:
        return [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content

    def _chat_ids(self, messages: list[Message], prompt: Prompt) -> list[int]:
        return self._ids(self._checked(messages, True, prompt))

    def _checked(self, messages: list[Message], add_generation_prompt: bool, prompt: Prompt) -> str:
        try:
            return self.render(messages, add_generation_prompt)
        except TemplateError as error:
            raise UsageError(
                f"{prompt.origin}: the chat template refuses this prompt ({error}). Mend it, or remove the row."
            ) from None

    def render(self, messages: list[Message], add_generation_prompt: bool, **overrides: Any) -> str:
        options = self.settings.chat_template_kwargs | overrides
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
