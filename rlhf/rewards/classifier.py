"""A Hugging Face sequence classifier as a reward. It reads text, never the policy's token ids."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import micro_batches
from rlhf.episode import Observation, Prompt
from rlhf.errors import UsageError, suggestion
from rlhf.models import pretrained
from rlhf.rewards import model_input
from rlhf.rewards.checkpoint import load_reward_tokenizer
from rlhf.rewards.weights import RewardWeights
from rlhf.runtime.processes import Runtime

CHECKED = 200  # prompts of each set, at start-up
ACTIVATIONS: dict[str, Any] = {"Identity": torch.clone, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh}


class Classifier:
    """`NAME` scores with the model's one output, and `NAME#LABEL` with that label's probability or regressed value."""

    def __init__(
        self,
        spec: str,
        options: dict[str, Any],
        policy_chats: bool,
        micro_batch_tokens: int,
        trust_remote_code: bool,
        where: str,
        runtime: Runtime,
        system_prompt: str | None = None,
    ) -> None:
        """`system_prompt` is the policy's."""
        name, _, label = spec.partition("#")
        self._origin = f"For the reward model '{name}'"
        self.micro_batch_tokens = micro_batch_tokens
        self.weights = RewardWeights(name, trust_remote_code, where, runtime)
        self.model, self.device = self.weights.model, self.weights.device
        tokenizer = load_reward_tokenizer(name, trust_remote_code)
        self._trained_with = getattr(self.model.config, model_input.TRAINED_WITH, {})
        self.label = self._label_index(name, label)
        self.activation = self._activation(name)
        self.reader = self._reader(name, options, tokenizer, system_prompt)
        self.expect(policy_chats)

    @property
    def fingerprint(self) -> str:
        """Of its weights, and of any function of its outputs that those do not settle."""
        is_regression = self.label is not None and self.model.config.problem_type == "regression"
        is_squashed = self.label is None and self.activation is not ACTIVATIONS["Identity"]
        return self.weights.fingerprint + (f" {self.activation.__name__}" if is_regression or is_squashed else "")

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse now a prompt that its own template cannot write."""
        for prompt in prompts[:CHECKED] if self.reader.renderer else ():
            self.reader.encode(replace(prompt, origin=f"{self._origin}, {prompt.origin}"), "a")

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

    def _activation(self, name: str) -> Callable[[Tensor], Tensor]:
        """[B, labels] → [B, labels]. For a label, it is what transformers' pipeline applies."""
        config = self.model.config
        if self.label is None:
            # A model that we trained from a cross-encoder still has that one's config.
            declared = (None if self._trained_with else _cross_encoder_activation(config)) or "Identity"
            if (activation := ACTIVATIONS.get(declared.rpartition(".")[2])) is None:
                raise UsageError(
                    f"The reward model '{name}' is a cross-encoder with the activation {declared}, and only "
                    f"{list(ACTIVATIONS)} are supported. Call it from a reward function."
                )
            return activation
        if config.problem_type == "regression":
            return ACTIVATIONS["Identity"]
        if config.problem_type == "multi_label_classification" or config.num_labels == 1:
            return torch.sigmoid
        return lambda logits: logits.softmax(-1)

    def _reader(
        self, name: str, options: dict[str, Any], tokenizer: Any, system_prompt: str | None
    ) -> model_input.Reader:
        usual = self._trained_with.get("layout") or model_input.usual_layout(
            self.model, tokenizer, self.label is not None
        )
        if usual == "text" and not self._trained_with and _cross_encoder_activation(self.model.config):
            usual = "pair"
        layout, possible = options.get("layout", usual), model_input.possible_layouts(tokenizer)
        if set(options) - {"layout"} or layout not in possible:
            raise UsageError(f"The reward model '{name}' got kwargs {options}. It takes 'layout', one of {possible}.")
        return model_input.Reader(
            self.model,
            tokenizer,
            layout,
            cuts_as_stock=bool(self._trained_with),
            system_prompt=(system_prompt if layout == "chat" else None) or self._trained_with.get("system_prompt"),
            chat_template_kwargs=self._trained_with.get("chat_template_kwargs", {}),
        )

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[Observation], completions: Sequence[str], tools: Sequence[Any] | None = None
    ) -> list[float]:
        cases = zip(prompts, tools or [None] * len(prompts), completions, strict=True)
        encodings = [
            self.reader.encode(Prompt(own, {"tools": offered}, self._origin), text) for own, offered, text in cases
        ]
        scores: dict[int, float] = {}
        for rows in self._batches([len(encoding["input_ids"]) for encoding in encodings]):
            # Without a pad id, a decoder cannot find the last token of a padded row.
            for part in [rows] if self.reader.pad_id is not None else [[row] for row in rows]:
                scores |= zip(part, self._score([encodings[row] for row in part]).tolist(), strict=True)
        return [scores[row] for row in range(len(encodings))]

    def _batches(self, lengths: list[int]) -> list[list[int]]:
        """Under LongRoPE, a row past the switch would change the scores of the shorter rows beside it."""
        switch = pretrained.longrope_switch(self.model.config) or math.inf
        short = [row for row, length in enumerate(lengths) if length <= switch]
        long = [row for row, length in enumerate(lengths) if length > switch]
        return [rows for side in (short, long) for rows in micro_batches(lengths, self.micro_batch_tokens, side)]

    def _score(self, encodings: list[model_input.Encoding]) -> Tensor:
        """→ [B]"""
        inputs = self.reader.inputs(encodings, self.device)
        logits = self.model(**inputs).logits.float()
        if logits.dim() == 3:  # verl's models score every token, and are read at the last
            logits = logits[torch.arange(len(logits)), inputs["attention_mask"].sum(-1) - 1]
        scores = self.activation(logits)
        return scores[:, 0] - self._trained_with.get("offset", 0.0) if self.label is None else scores[:, self.label]


def _cross_encoder_activation(config: Any) -> str | None:
    """The class that sentence-transformers applies to a score, under the key of its newer or its older versions."""
    newer = getattr(config, "sentence_transformers", None) or {}
    return newer.get("activation_fn") or getattr(config, "sbert_ce_default_activation_function", None)
