"""A prompt and a completion → what a reward model reads. Its training and its scoring both come through here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf import pretrained
from rlhf.episode import Message, Observation
from rlhf.settings import as_list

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
        self, model: Any, tokenizer: Any, layout: str, separator: str = "", cuts_as_stock: bool = False
    ) -> None:
        """With `cuts_as_stock`, a long text is cut as the tokenizer would with `truncation=True`."""
        self.cuts_as_stock = cuts_as_stock
        self.tokenizer, self.layout, self.separator = tokenizer, layout, separator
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

    def encode(self, prompt: Observation, completion: str) -> Encoding:
        """Text that is too long loses the beginning of its prompt."""
        messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.layout == "chat":
            conversation = [*messages, {"role": "assistant", "content": completion}]
            ids = self._ids(self.tokenizer.apply_chat_template(conversation, tokenize=False))
            return self._within_window(ids[-self.window :] if self.cuts_as_stock else ids)
        question = "\n\n".join(message["content"] for message in messages)
        if self.layout == "pair":
            needed = len(self._ids(completion)) + self.tokenizer.num_special_tokens_to_add(pair=True)
            strategy = "only_first" if needed < self.window and not self.cuts_as_stock else "longest_first"
            # As a batch, where an empty completion still counts as the second of a pair.
            pair = self.tokenizer([question], [completion], truncation=strategy, max_length=self.window)
            return {key: rows[0] for key, rows in pair.items()}
        text = completion if self.layout == "completion" else question + self.separator + completion
        if not self.is_decoder:
            return dict(self.tokenizer(text, truncation=True, max_length=self.window))
        ids = self._ids(text)
        bos = [] if ids[: len(self.bos)] == self.bos else self.bos
        return self._within_window(bos + ids + as_list(self.tokenizer.eos_token_id))

    def _within_window(self, ids: list[int]) -> Encoding:
        if len(ids) > self.window:
            bos = self.bos if ids[: len(self.bos)] == self.bos else []
            ids = bos + ids[len(bos) - self.window :]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
