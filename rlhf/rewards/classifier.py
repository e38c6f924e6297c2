"""A Hugging Face sequence classifier as a reward. It reads text, never the policy's token ids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf import pretrained
from rlhf.batch import micro_batches
from rlhf.episode import Message
from rlhf.errors import UsageError, suggestion
from rlhf.rewards.weights import RewardWeights
from rlhf.runtime.processes import Runtime
from rlhf.settings import as_list

LAYOUTS = ("chat", "pair", "text", "completion")
Encoding = dict[str, list[int]]


class Classifier:
    """`NAME` scores with the model's one output, and `NAME#LABEL` with the probability of that label."""

    def __init__(
        self,
        spec: str,
        options: dict[str, Any],
        policy_chats: bool,
        micro_batch_tokens: int,
        trust_remote_code: bool,
        where: str,
        runtime: Runtime,
    ) -> None:
        name, _, label = spec.partition("#")
        self.policy_chats, self.micro_batch_tokens = policy_chats, micro_batch_tokens
        self.weights = RewardWeights(name, trust_remote_code, where, runtime)
        self.model, self.device = self.weights.model, self.weights.device
        self.tokenizer = pretrained.load_tokenizer(name, "reward model", trust_remote_code)
        self.tokenizer.truncation_side = "left"
        self.label = self._label_index(name, label)
        self.is_decoder = hasattr(self.model, "score")  # transformers' name for a head that reads the last token
        self.window = self._window()
        self.bos = pretrained.leading_special_ids(self.tokenizer)
        self.layout = self._layout(name, options)

    def _label_index(self, name: str, label: str) -> int | None:
        labels = {text: int(index) for index, text in self.model.config.id2label.items()}
        if not label and len(labels) == 1:
            return None
        if label not in labels:
            problem = f"has no label '{label}'" if label else "has several labels"
            hint = suggestion(label.upper(), labels) or suggestion(label.lower(), labels)
            raise UsageError(f"The reward model '{name}' {problem}.{hint} Write NAME#LABEL with one of {list(labels)}.")
        return labels[label]

    def _window(self) -> int:
        positions = pretrained.context_length(self.model.config) or 2**31
        # RoBERTa counts its positions from after the pad id.
        embeddings: Any = getattr(self.model.base_model, "embeddings", None)
        reserved = embeddings.padding_idx + 1 if hasattr(embeddings, "padding_idx") and not self.is_decoder else 0
        return min(self.tokenizer.model_max_length, positions - reserved)

    def _layout(self, name: str, options: dict[str, Any]) -> str:
        if self.tokenizer.chat_template:
            usual = "chat"
        else:
            usual = "text" if self.is_decoder or self.label is not None else "pair"
        layout = options.get("layout", usual)
        possible = [option for option in LAYOUTS if option != "chat" or self.tokenizer.chat_template]
        if set(options) - {"layout"} or layout not in possible:
            raise UsageError(f"The reward model '{name}' got kwargs {options}. It takes 'layout', one of {possible}.")
        return layout

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str | list[Message]], completions: Sequence[str]) -> list[float]:
        encodings = [self._encode(prompt, text) for prompt, text in zip(prompts, completions, strict=True)]
        scores: dict[int, float] = {}
        for rows in micro_batches([len(encoding["input_ids"]) for encoding in encodings], self.micro_batch_tokens):
            # Without a pad id, a decoder cannot find the last token of a padded row.
            for part in [rows] if self._pad_id is not None else [[row] for row in rows]:
                scores |= zip(part, self._score([encodings[row] for row in part]).tolist(), strict=True)
        return [scores[row] for row in range(len(encodings))]

    @property
    def _pad_id(self) -> int | None:
        configured = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        return configured if configured is not None or self.is_decoder else self.tokenizer.pad_token_id

    def _score(self, encodings: list[Encoding]) -> Tensor:
        """→ [B]. The model pools its own output, so it reads its score where it did in its training."""
        width = max(len(encoding["input_ids"]) for encoding in encodings)
        inputs = {}
        for key in encodings[0]:
            filler = (self._pad_id or 0) if key == "input_ids" else 0
            rows = [encoding[key] + [filler] * (width - len(encoding[key])) for encoding in encodings]
            inputs[key] = torch.tensor(rows, device=self.device)
        logits = self.model(**inputs, **({"use_cache": False} if self.is_decoder else {})).logits.float()
        if self.label is None:
            return logits[:, 0]
        independent = logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self.label]

    def _encode(self, prompt: str | list[Message], completion: str) -> Encoding:
        """Text that is too long loses the beginning of its prompt."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.layout == "chat":
            conversation = [*messages, {"role": "assistant", "content": completion}]
            return self._within_window(self._ids(self.tokenizer.apply_chat_template(conversation, tokenize=False)))
        question = "\n\n".join(message["content"] for message in messages)
        if self.layout == "pair":
            needed = len(self._ids(completion)) + self.tokenizer.num_special_tokens_to_add(pair=True)
            strategy = "only_first" if needed < self.window else "longest_first"
            # As a batch, where an empty completion still counts as the second of a pair.
            pair = self.tokenizer([question], [completion], truncation=strategy, max_length=self.window)
            return {key: rows[0] for key, rows in pair.items()}
        separator = "\n\n" if self.policy_chats else ""
        text = completion if self.layout == "completion" else question + separator + completion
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
