"""A prompt and a completion → what a reward model reads. Its training and its scoring both come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf.chat.markup import Markup
from rlhf.chat.messages import BadMessage, as_messages, as_plain_text, with_answer, with_system_prompt
from rlhf.chat.omissions import refuse_omissions, writes_tools
from rlhf.chat.renderer import Renderer, RowRefused
from rlhf.chat.template import ANSWER
from rlhf.config.base import as_list
from rlhf.episode import Message, Observation, Prompt
from rlhf.errors import UsageError
from rlhf.models import pretrained

LAYOUTS = ("chat", "pair", "text", "completion")
TRAINED_WITH = "rlhf_reading"  # in the config.json of a reward model that we trained: its layout, separator and offset
Encoding = dict[str, list[int]]


def is_decoder(model: Any) -> bool:
    return hasattr(model, "score")  # transformers' name for a head that reads the last token


def possible_layouts(tokenizer: Any) -> list[str]:
    return [layout for layout in LAYOUTS if layout != "chat" or tokenizer.chat_template]


def usual_layout(model: Any, tokenizer: Any, has_labels: bool = False) -> str:
    return "chat" if tokenizer.chat_template else "text" if is_decoder(model) or has_labels else "pair"


class Reader:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        layout: str,
        separator: str = "",
        cuts_as_stock: bool = False,
        system_prompt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] = {},
    ) -> None:
        """With `cuts_as_stock`, a long text is cut as the tokenizer would with `truncation=True`."""
        self.cuts_as_stock = cuts_as_stock
        self.tokenizer, self.layout, self.separator = tokenizer, layout, separator
        self.system_prompt = system_prompt
        self.renderer = Renderer(tokenizer, chat_template_kwargs) if layout == "chat" else None
        self.markup = self.renderer.markup if self.renderer else Markup(tokenizer)
        tokenizer.truncation_side = "left"
        self.is_decoder, self.bos = is_decoder(model), pretrained.leading_special_ids(tokenizer)
        # RoBERTa counts its positions from after the pad id.
        embeddings: Any = getattr(model.base_model, "embeddings", None)
        reserved = embeddings.padding_idx + 1 if hasattr(embeddings, "padding_idx") and not self.is_decoder else 0
        positions = pretrained.context_length(model.config) or 2**31
        self.window: int = min(tokenizer.model_max_length, positions - reserved)
        configured = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.pad_id: int | None = configured if configured is not None or self.is_decoder else tokenizer.pad_token_id

    def inputs(self, encodings: Sequence[Any], device: torch.device) -> dict[str, Any]:
        """Each is [B, T]. The model pools its own output, so it reads its score where it did in its training."""
        width = max(len(encoding["input_ids"]) for encoding in encodings)
        inputs: dict[str, Tensor] = {}
        for key in encodings[0]:
            filler = (self.pad_id or 0) if key == "input_ids" else 0
            rows = [[*encoding[key], *[filler] * (width - len(encoding[key]))] for encoding in encodings]
            inputs[key] = torch.tensor(rows, device=device)
        return inputs | ({"use_cache": False} if self.is_decoder else {})

    def encode(self, prompt: Prompt, answer: Observation, is_trained_on: bool = False) -> Encoding:
        """Text that is too long loses the beginning of its prompt."""
        content = with_system_prompt(prompt.content, self.system_prompt)
        if self.renderer:
            text = rendered(self.renderer, replace(prompt, content=content), answer, is_trained_on)
            ids = self.markup.encode(text)
            return self._within_window(ids[-self.window :] if self.cuts_as_stock else ids)
        messages = with_answer(content, answer)
        asked = len(messages) - len(as_messages(answer))
        try:
            question = "\n\n".join(map(as_plain_text, messages[:asked]))
            completion = "\n".join(map(as_plain_text, messages[asked:]))
        except BadMessage as fault:
            raise UsageError(f"{prompt.origin}: {fault}.") from None
        # A completion that spells out a separator or an EOS must not move the place where its score is read.
        cut = {"max_length": self.window, "split_special_tokens": True}
        if self.layout == "pair":
            needed = len(self.markup.encode(self.markup.escaped(completion)))
            needed += self.tokenizer.num_special_tokens_to_add(pair=True)
            strategy = "only_first" if needed < self.window and not self.cuts_as_stock else "longest_first"
            # As a batch, where an empty completion still counts as the second of a pair.
            pair = self.tokenizer([question], [completion], truncation=strategy, **cut)
            return {key: rows[0] for key, rows in pair.items()}
        before = "" if self.layout == "completion" else question + self.separator
        if not self.is_decoder:
            return dict(self.tokenizer(before + completion, truncation=True, **cut))
        # A lone text is read as the policy reads it, where a special token's name is that token.
        before = before if isinstance(content, str) else self.markup.escaped(before)
        ids = self.markup.encode(before + self.markup.escaped(completion))
        bos = [] if ids[: len(self.bos)] == self.bos else self.bos
        return self._within_window(bos + ids + as_list(self.tokenizer.eos_token_id))

    def _within_window(self, ids: list[int]) -> Encoding:
        if len(ids) > self.window:
            bos = self.bos if ids[: len(self.bos)] == self.bos else []
            ids = bos + ids[len(bos) - self.window :]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}


def rendered(renderer: Renderer, prompt: Prompt, answer: Observation, is_trained_on: bool) -> str:
    """A row to train on must be written whole. One to score was made for the policy's template, which is another."""
    messages = with_answer(prompt.content, answer)
    if renderer.syntax.is_rendered(as_messages(prompt.content)[0]["content"]) and isinstance(prompt.content, str):
        if is_trained_on:
            raise RowRefused(
                f"{prompt.origin}: the prompt has been through a chat template already, and would be wrapped in one "
                "again. Give its messages, or set layout to 'text'."
            )
        return prompt.content + renderer.markup.escaped(messages[-1]["content"]) + renderer.syntax.closing
    if is_trained_on:
        conversation = renderer.conversation(messages, prompt.columns, prompt.origin)
        answers = range(len(messages) - len(as_messages(answer)), len(messages))
        refuse_omissions(conversation, answers, is_read_whole=True)
        return conversation.render(conversation.messages)
    if not renderer.template.writes_calls:
        messages = list(map(_without_calls, messages))
    conversation = renderer.conversation(messages, {"tools": prompt.columns.get("tools")}, prompt.origin)
    if conversation.options.get("tools") and not writes_tools(conversation, conversation.messages):
        del conversation.options["tools"]
    refuse_omissions(replace(conversation, messages=[*conversation.messages[:-1], ANSWER]), is_read_whole=True)
    try:
        return conversation.render(conversation.messages)
    except RowRefused as refusal:  # the prompt is known to be good, so this costs only its own episode
        raise ValueError(str(refusal)) from None


def _without_calls(message: Message) -> Message:
    """For a template that knows no tools: a call is a part of the answer's text, and its result is a user's."""
    if message["role"] == "tool":
        return {"role": "user", "content": message["content"]}
    return {"role": "assistant", "content": as_plain_text(message)} if message.get("tool_calls") else message
