"""This encodes a prompt and a completion for a reward model. Training and scoring both use it, so they agree."""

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
TRAINED_WITH = "rlhf_reading"  # the key in config.json under which `train-reward` stores how it encoded texts
Encoding = dict[str, list[int]]


def is_decoder(model: Any) -> bool:
    return hasattr(model, "score")  # transformers' name for a head that reads the last token


def possible_layouts(tokenizer: Any) -> list[str]:
    return [layout for layout in LAYOUTS if layout != "chat" or tokenizer.chat_template]


def default_layout(model: Any, tokenizer: Any, has_labels: bool = False) -> str:
    if tokenizer.chat_template:
        return "chat"
    return "text" if is_decoder(model) or has_labels else "pair"


class RewardEncoder:
    """Encodes texts in one of the `LAYOUTS`, and truncates them to the model's context window."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        layout: str,
        separator: str = "",
        truncates_like_tokenizer: bool = False,
        system_prompt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] = {},
    ) -> None:
        """With `truncates_like_tokenizer`, a long text is truncated as the tokenizer would with `truncation=True`."""
        self.truncates_like_tokenizer = truncates_like_tokenizer
        self.tokenizer = tokenizer
        self.layout = layout
        self.separator = separator
        self.system_prompt = system_prompt
        self.renderer = Renderer(tokenizer, chat_template_kwargs) if layout == "chat" else None
        self.markup = self.renderer.markup if self.renderer else Markup(tokenizer)
        tokenizer.truncation_side = "left"
        self.is_decoder = is_decoder(model)
        self.bos = pretrained.leading_special_ids(tokenizer)
        # RoBERTa counts its positions from after the pad id.
        embeddings: Any = getattr(model.base_model, "embeddings", None)
        reserved = embeddings.padding_idx + 1 if hasattr(embeddings, "padding_idx") and not self.is_decoder else 0
        positions = pretrained.context_length(model.config) or 2**31
        self.window: int = min(tokenizer.model_max_length, positions - reserved)
        config_pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.pad_id: int | None = (
            config_pad_id if config_pad_id is not None or self.is_decoder else tokenizer.pad_token_id
        )

    def inputs(self, encodings: Sequence[Any], device: torch.device) -> dict[str, Any]:
        """Right-padded tensors, each [B, T]. The model does its own pooling, so it reads the score where it was trained
        to.
        """
        width = max(len(encoding["input_ids"]) for encoding in encodings)
        inputs: dict[str, Tensor] = {}
        for key in encodings[0]:
            padding = (self.pad_id or 0) if key == "input_ids" else 0
            rows = [list(encoding[key]) + [padding] * (width - len(encoding[key])) for encoding in encodings]
            inputs[key] = torch.tensor(rows, device=device)
        return inputs | ({"use_cache": False} if self.is_decoder else {})

    def encode(self, prompt: Prompt, answer: Observation, is_trained_on: bool = False) -> Encoding:
        """Text that is too long loses the beginning of its prompt."""
        content = with_system_prompt(prompt.content, self.system_prompt)
        if self.renderer:
            text = rendered(self.renderer, replace(prompt, content=content), answer, is_trained_on)
            ids = self.markup.encode(text)
            return self._truncated(ids[-self.window :] if self.truncates_like_tokenizer else ids)
        messages = with_answer(content, answer)
        answer_start = len(messages) - len(as_messages(answer))
        try:
            question = "\n\n".join(map(as_plain_text, messages[:answer_start]))
            completion = "\n".join(map(as_plain_text, messages[answer_start:]))
        except BadMessage as error:
            raise UsageError(f"{prompt.origin}: {error}.") from None
        # A completion that spells out a separator or an EOS must not move the position at which its score is read.
        options = {"max_length": self.window, "split_special_tokens": True}
        if self.layout == "pair":
            needed = len(self.markup.encode(self.markup.escaped(completion)))
            needed += self.tokenizer.num_special_tokens_to_add(pair=True)
            strategy = "only_first" if needed < self.window and not self.truncates_like_tokenizer else "longest_first"
            # Only in a batch does an empty completion still count as the second text of a pair.
            pair = self.tokenizer([question], [completion], truncation=strategy, **options)
            return {key: rows[0] for key, rows in pair.items()}
        prefix = "" if self.layout == "completion" else question + self.separator
        if not self.is_decoder:
            return dict(self.tokenizer(prefix + completion, truncation=True, **options))
        # A plain-text prompt is read as the policy reads it, where a special token's name is that token.
        prefix = prefix if isinstance(content, str) else self.markup.escaped(prefix)
        ids = self.markup.encode(prefix + self.markup.escaped(completion))
        bos = [] if ids[: len(self.bos)] == self.bos else self.bos
        return self._truncated(bos + ids + as_list(self.tokenizer.eos_token_id))

    def _truncated(self, ids: list[int]) -> Encoding:
        if len(ids) > self.window:
            bos = self.bos if ids[: len(self.bos)] == self.bos else []
            ids = bos + ids[len(bos) - self.window :]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}


def rendered(renderer: Renderer, prompt: Prompt, answer: Observation, is_trained_on: bool) -> str:
    """Applies the reward model's chat template.

    A row to train on must be rendered in full. A row to score was made for the policy's template, so this one may leave
    out the tools that it cannot render.
    """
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
