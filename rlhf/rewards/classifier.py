"""A Hugging Face sequence classifier as a reward. It reads text, never the policy's token ids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf import pretrained
from rlhf.batch import micro_batches
from rlhf.episode import Message
from rlhf.errors import UsageError, suggestion
from rlhf.rewards import reading
from rlhf.rewards.weights import RewardWeights
from rlhf.runtime.processes import Runtime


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
        self.micro_batch_tokens = micro_batch_tokens
        self.weights = RewardWeights(name, trust_remote_code, where, runtime)
        self.model, self.device = self.weights.model, self.weights.device
        tokenizer = pretrained.load_tokenizer(name, "reward model", trust_remote_code)
        self._trained_with = getattr(self.model.config, reading.TRAINED_WITH, {})
        self.label = self._label_index(name, label)
        self.reader = self._reader(name, options, tokenizer)
        self.expect(policy_chats)

    def expect(self, policy_chats: bool) -> None:
        """An answer is set apart from its prompt, and a continuation is not. A model that we trained knows its own."""
        self.reader.separator = self._trained_with.get("separator", "\n\n" if policy_chats else "")

    def _label_index(self, name: str, label: str) -> int | None:
        labels = {text: int(index) for index, text in self.model.config.id2label.items()}
        if not label and len(labels) == 1:
            return None
        if label not in labels:
            problem = f"has no label '{label}'" if label else "has several labels"
            hint = suggestion(label.upper(), labels) or suggestion(label.lower(), labels)
            raise UsageError(f"The reward model '{name}' {problem}.{hint} Write NAME#LABEL with one of {list(labels)}.")
        return labels[label]

    def _reader(self, name: str, options: dict[str, Any], tokenizer: Any) -> reading.Reader:
        usual = self._trained_with.get("layout") or reading.usual_layout(self.model, tokenizer, self.label is not None)
        layout, possible = options.get("layout", usual), reading.possible_layouts(tokenizer)
        if set(options) - {"layout"} or layout not in possible:
            raise UsageError(f"The reward model '{name}' got kwargs {options}. It takes 'layout', one of {possible}.")
        return reading.Reader(self.model, tokenizer, layout, cuts_as_stock=bool(self._trained_with))

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str | list[Message]], completions: Sequence[str]) -> list[float]:
        encodings = [self.reader.encode(prompt, text) for prompt, text in zip(prompts, completions, strict=True)]
        scores: dict[int, float] = {}
        for rows in micro_batches([len(encoding["input_ids"]) for encoding in encodings], self.micro_batch_tokens):
            # Without a pad id, a decoder cannot find the last token of a padded row.
            for part in [rows] if self.reader.pad_id is not None else [[row] for row in rows]:
                scores |= zip(part, self._score([encodings[row] for row in part]).tolist(), strict=True)
        return [scores[row] for row in range(len(encodings))]

    def _score(self, encodings: list[reading.Encoding]) -> Tensor:
        """→ [B]"""
        logits = self.model(**self.reader.inputs(encodings, self.device)).logits.float()
        if self.label is None:
            return logits[:, 0] - self._trained_with.get("offset", 0.0)
        independent = logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self.label]
