"""`PromptEncoder` turns a prompt into the token ids that the policy reads, with or without a chat template."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from rlhf.chat.markup import Markup, unescaped
from rlhf.chat.messages import INSTRUCTING_ROLES, REASONING_KEYS, as_messages, with_system_prompt
from rlhf.chat.omissions import refuse_omissions
from rlhf.chat.renderer import PREFILL, Conversation, Renderer, RowRefused
from rlhf.config.env import FormatSettings
from rlhf.data.conversations import as_transcript
from rlhf.episode import Message, Observation, Prompt
from rlhf.errors import UsageError
from rlhf.models.pretrained import leading_special_ids

NEEDS_A_TEMPLATE = "Set chat_template, or give a model that has one"

Encode = Callable[[Sequence[Message]], list[int]]


class PromptEncoder:
    def __init__(self, tokenizer: Any, settings: FormatSettings) -> None:
        if settings.prompt_format == "chat" and not tokenizer.chat_template:
            raise UsageError("prompt_format is 'chat', but the tokenizer has no chat template. Set chat_template.")
        self.tokenizer = tokenizer
        self.settings = settings
        self.chat = settings.prompt_format != "text" and bool(tokenizer.chat_template)
        self.bos = leading_special_ids(tokenizer)
        self.markup = self.renderer.markup if self.chat else Markup(tokenizer)

    @cached_property
    def renderer(self) -> Renderer:
        """Only for a tokenizer with a chat template."""
        return Renderer(self.tokenizer, self.settings.chat_template_kwargs)

    def refuse_unused_options(self) -> None:
        options = self.settings.chat_template_kwargs
        if self.chat and (cause := self.renderer.unused_option(options)):
            raise UsageError(f"chat_template_kwargs would have no effect: {cause} Remove it.")
        if not self.chat and options.keys() - {PREFILL}:
            raise UsageError("chat_template_kwargs would have no effect, since no chat template is in use. Remove it.")

    def encode(self, prompt: Prompt) -> list[int]:
        if not self.chat:
            return self.with_bos(self.markup.encode(self.text(prompt)))
        conversation = self.conversation(prompt)
        refuse_omissions(conversation)
        return self.markup.encode(conversation.render_prompt(conversation.messages))

    def encode_ending(self, prompt: Prompt, limit: int) -> tuple[list[int], bool]:
        """At most `limit` ids of a prompt's end, and whether any are lost. The BOS, system and markup stay whole."""
        if self.chat:
            conversation = self.conversation(prompt)
            refuse_omissions(conversation)

            def encode(messages: Sequence[Message]) -> list[int]:
                return self.markup.encode(conversation.render_prompt(messages))

            newest, ids = _newest_exchanges(conversation.messages, encode, limit)
            if len(ids) <= limit:
                return ids, len(newest) < len(conversation.messages)
            if ids := self._with_last_question_cut(newest, encode, len(ids) - limit, limit):
                return ids, True
        else:
            ids = self.encode(prompt)
            if len(ids) <= limit:
                return ids, False
            if limit > len(self.bos):
                return self.bos + ids[len(self.bos) - limit :], True
        raise UsageError(f"{prompt.origin}: nothing of the prompt is left in {limit} tokens. Raise max_prompt_tokens.")

    def _with_last_question_cut(self, messages: list[Message], encode: Encode, excess: int, limit: int) -> list[int]:
        """The ids after the beginning of the last question is cut off, or none if that is not enough."""
        index = max(index for index, message in enumerate(messages) if message["role"] != "assistant")
        while excess > 0:
            content = messages[index]["content"]
            remaining = self.markup.encode(content)[excess:]
            shorter = self.tokenizer.decode(remaining, clean_up_tokenization_spaces=False).lstrip("\ufffd")
            if not 0 < len(shorter) < len(unescaped(content)):
                return []
            messages[index] = messages[index] | {"content": self.markup.escaped(shorter)}
            ids = encode(messages)
            excess = len(ids) - limit
        return ids

    def conversation(self, prompt: Prompt, answer: Sequence[Message] = ()) -> Conversation:
        if self.is_rendered(prompt.content) or self._wraps_rendered(prompt.content):
            raise RowRefused(
                f"{prompt.origin}: the prompt has been through a chat template already, and would be wrapped in one "
                "again. Set prompt_format to 'text' to have it read as it is, or give its messages."
            )
        messages = as_messages(with_system_prompt(prompt.content, self.settings.system_prompt))
        return self.renderer.conversation([*messages, *answer], prompt.columns, prompt.origin)

    def is_rendered(self, content: Observation) -> bool:
        """Whether the prompt is text that a chat template has written."""
        text = _lone_text(content)
        return text is not None and bool(self.tokenizer.chat_template) and self.renderer.syntax.is_rendered(text)

    def _wraps_rendered(self, content: Observation) -> bool:
        """Whether a row's system column has been put before such text."""
        turns = [message for message in as_messages(content) if message["role"] not in INSTRUCTING_ROLES]
        return self.is_rendered(turns)

    def text(self, prompt: Prompt) -> str:
        """The prompt as text, without a chat template.

        In a lone text, a special token's name stands for that token. In a conversation it is escaped.
        """
        self.refuse_options(prompt)
        content = with_system_prompt(prompt.content, self.settings.system_prompt)
        if (text := _lone_text(content)) is not None:
            return text
        if self._wraps_rendered(content):
            raise RowRefused(
                f"{prompt.origin}: the prompt has been through a chat template already, so no system prompt can be put "
                "before it. Remove system_prompt or the row's system column."
            )
        messages = as_messages(content)
        self.refuse_structure(messages, prompt.origin)
        *earlier, last = self.markup.escaped(messages)
        if last["role"] != "assistant":
            return as_transcript([*earlier, last])
        return as_transcript(earlier) + (f" {last['content']}" if last["content"] else "")

    def refuse_options(self, prompt: Prompt) -> None:
        """Refuse a row with tools or template options, which would be ignored without a chat template."""
        tools = prompt.columns.get("tools")
        options = prompt.columns.get("chat_template_kwargs")
        has_tools = isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools)
        has_options = isinstance(options, dict) and any(value for name, value in options.items() if name != PREFILL)
        if (has_tools or has_options) and not self.is_rendered(prompt.content):
            column = "tools" if has_tools else "chat_template_kwargs"
            raise RowRefused(f"{prompt.origin}: only a chat template reads the row's {column}. {NEEDS_A_TEMPLATE}.")

    @staticmethod
    def refuse_structure(messages: Sequence[Message], origin: str, keys: Sequence[str] = ()) -> None:
        """Without a chat template, there is no way to write tool calls, or these other keys."""
        for number, message in enumerate(messages, 1):
            if lost := next(filter(message.get, ("tool_calls", *keys)), None):
                what = "reasoning" if lost in REASONING_KEYS else "tool calls"
                raise RowRefused(
                    f"{origin}: only a chat template can write the {what} of message {number}. {NEEDS_A_TEMPLATE}."
                )

    def with_bos(self, ids: list[int]) -> list[int]:
        """Tokenizers cannot be left to add the BOS: some also close the text with an EOS, or add a second BOS."""
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def end_of_turn(self, content: Observation) -> str | None:
        """The marker with which the template ends an answer to this prompt, if it has one."""
        return self.renderer.syntax.end.stop if self.chat or self.is_rendered(content) else None

    def end_of_answer_id(self) -> int | None:
        end = self.end_of_turn("")
        return self.tokenizer.eos_token_id if end is None else self.marker_id(end)

    def closing_id(self) -> int | None:
        """The special token that directly follows an answer's text. A stored run's fingerprint holds it."""
        match = self.markup.pattern.match(self.renderer.syntax.closing.lstrip()) if self.chat else None
        return self.markup.special.get(match[0]) if match else None

    def marker_id(self, marker: str) -> int:
        return self.renderer.markup.markers[marker]


def _lone_text(content: Observation) -> str | None:
    if isinstance(content, str):
        return content
    return content[0]["content"] if len(content) == 1 and content[0]["role"] == "user" else None


def _newest_exchanges(messages: list[Message], encode: Encode, limit: int) -> tuple[list[Message], list[int]]:
    """As many of the last exchanges as fit, at least one, and their ids. Little of what comes before is encoded."""
    instructions = [index for index, message in enumerate(messages) if message["role"] in INSTRUCTING_ROLES]
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    starts = [0, *questions[1:]]

    @cache
    def newest(count: int) -> tuple[list[Message], list[int]]:
        start = starts[-count]
        remaining = [messages[index] for index in instructions if index < start] + messages[start:]
        return remaining, encode(remaining)

    def is_too_long(count: int) -> bool:
        return len(newest(count)[1]) > limit

    # Double the count until it is too long, and then bisect.
    fitting = tried = 1
    while not is_too_long(tried) and fitting < len(starts):
        fitting = tried
        tried = min(2 * tried, len(starts))
    return newest(fitting + bisect_left(range(fitting + 1, tried), True, key=is_too_long))
