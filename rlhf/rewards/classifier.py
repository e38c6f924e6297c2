"""This makes a reward of a Hugging Face sequence classifier. It reads text, never the policy's token ids."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rlhf.episode import Observation, Prompt
from rlhf.errors import UsageError, suggestion
from rlhf.models import pretrained
from rlhf.rewards import model_input
from rlhf.rewards.model_loading import load_reward_tokenizer
from rlhf.rewards.weights import RewardWeights
from rlhf.runtime.budgets import MicroBatchSize
from rlhf.runtime.processes import Runtime
from rlhf.utils.row_splitting import micro_batches

PROMPTS_TO_CHECK = 200  # of each data set, at start-up
ACTIVATIONS: dict[str, Any] = {"Identity": torch.clone, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh}


class Classifier:
    """`NAME` scores with the model's one output, and `NAME#LABEL` with that label's probability or regressed value."""

    def __init__(
        self,
        spec: str,
        options: dict[str, Any],
        policy_chats: bool,
        micro_batch_tokens: int | None,
        trust_remote_code: bool,
        reward_device: str,
        runtime: Runtime,
        system_prompt: str | None = None,
    ) -> None:
        """`system_prompt` is the one that the policy gets."""
        name, _, label = spec.partition("#")
        self._origin = f"For the reward model '{name}'"
        self.micro_batch = MicroBatchSize(micro_batch_tokens, runtime.device.type)
        self.weights = RewardWeights(name, trust_remote_code, reward_device, runtime)
        self.model = self.weights.model
        self.device = self.weights.device
        tokenizer = load_reward_tokenizer(name, trust_remote_code)
        self.trained_with = getattr(self.model.config, model_input.TRAINED_WITH, {})
        self.label = self._label_index(name, label)
        self.activation = self._choose_activation(name)
        self.reader = self._make_reader(name, options, tokenizer, system_prompt)
        self.expect(policy_chats)

    @property
    def fingerprint(self) -> str:
        """Identifies the weights, and any activation that the weights and the label do not determine."""
        is_regression = self.label is not None and self.model.config.problem_type == "regression"
        is_squashed = self.label is None and self.activation is not ACTIVATIONS["Identity"]
        return self.weights.fingerprint + (f" {self.activation.__name__}" if is_regression or is_squashed else "")

    @property
    def gives_probability(self) -> bool:
        return self.activation not in (ACTIVATIONS["Identity"], ACTIVATIONS["Tanh"])

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses at start-up a prompt that the reward model's chat template cannot render."""
        if self.reader.renderer:
            for prompt in prompts[:PROMPTS_TO_CHECK]:
                self.reader.encode(replace(prompt, origin=f"{self._origin}, {prompt.origin}"), "a")

    def expect(self, policy_chats: bool) -> None:
        """Sets what separates a prompt from its completion: a blank line before a chat answer, and nothing otherwise.

        A model from `rlhf train-reward` keeps the separator that it was trained with.
        """
        self.reader.separator = self.trained_with.get("separator", "\n\n" if policy_chats else "")

    def _label_index(self, name: str, label: str) -> int | None:
        labels = {text: int(index) for index, text in self.model.config.id2label.items()}
        if not label and len(labels) == 1:
            return None
        if label not in labels:
            problem = f"has no label '{label}'" if label else "has several labels"
            hint = suggestion(label.upper(), labels) or suggestion(label.lower(), labels)
            raise UsageError(f"The reward model '{name}' {problem}.{hint} Write NAME#LABEL with one of {list(labels)}.")
        return labels[label]

    def _choose_activation(self, name: str) -> Callable[[Tensor], Tensor]:
        """A function [B, labels] → [B, labels]. For a label, it is what transformers' pipeline applies."""
        config = self.model.config
        if self.label is None:
            # A model that we trained from a cross-encoder still has that one's config.
            declared = (None if self.trained_with else _cross_encoder_activation(config)) or "Identity"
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

    def _make_reader(
        self, name: str, options: dict[str, Any], tokenizer: Any, system_prompt: str | None
    ) -> model_input.RewardEncoder:
        has_labels = self.label is not None
        default_layout = self.trained_with.get("layout") or model_input.default_layout(
            self.model, tokenizer, has_labels
        )
        if default_layout == "text" and not self.trained_with and _cross_encoder_activation(self.model.config):
            default_layout = "pair"
        layout = options.get("layout", default_layout)
        possible = model_input.possible_layouts(tokenizer)
        if set(options) - {"layout"} or layout not in possible:
            raise UsageError(f"The reward model '{name}' got kwargs {options}. It takes 'layout', one of {possible}.")
        return model_input.RewardEncoder(
            self.model,
            tokenizer,
            layout,
            truncates_like_tokenizer=bool(self.trained_with),
            system_prompt=(system_prompt if layout == "chat" else None) or self.trained_with.get("system_prompt"),
            chat_template_kwargs=self.trained_with.get("chat_template_kwargs", {}),
        )

    def __call__(
        self, prompts: Sequence[Observation], completions: Sequence[str], tools: Sequence[Any] | None = None
    ) -> list[float]:
        encodings = [
            self.reader.encode(Prompt(prompt, {"tools": schemas}, self._origin), completion)
            for prompt, schemas, completion in zip(prompts, tools or [None] * len(prompts), completions, strict=True)
        ]
        return self.score(encodings)

    @torch.no_grad()
    def score(self, encodings: Sequence[Any]) -> list[float]:
        """The rewards of texts that `reader` has encoded."""

        def score_all() -> list[float]:
            micro_batches = self._micro_batches([len(encoding["input_ids"]) for encoding in encodings])
            passes = [partial(self._score, [encodings[row] for row in rows]) for rows in micro_batches]
            scores = dict(zip(chain(*micro_batches), torch.cat(self.weights.run(passes)).tolist(), strict=True))
            return [scores[row] for row in range(len(encodings))]

        return self.micro_batch.shrinking(score_all) if encodings else []

    def _micro_batches(self, lengths: list[int]) -> list[list[int]]:
        """The rows of each forward pass."""
        if self.reader.pad_id is None:  # without a pad id, a decoder cannot find the last token of a padded row
            return [[row] for row in range(len(lengths))]
        # Under LongRoPE, a row past the switch would change the scores of the shorter rows beside it.
        switch = pretrained.longrope_switch(self.model.config) or math.inf
        short = [row for row, length in enumerate(lengths) if length <= switch]
        long = [row for row, length in enumerate(lengths) if length > switch]
        return [rows for side in (short, long) for rows in micro_batches(lengths, self.micro_batch.tokens, side)]

    def _score(self, encodings: list[model_input.Encoding]) -> Tensor:
        """Returns the scores, [B]."""
        inputs = self.reader.inputs(encodings, self.device)
        logits = self.model(**inputs).logits.float()
        if logits.dim() == 3:  # verl's models score every token, and are read at the last
            logits = logits[torch.arange(len(logits)), inputs["attention_mask"].sum(-1) - 1]
        scores = self.activation(logits)
        return scores[:, 0] - self.trained_with.get("offset", 0.0) if self.label is None else scores[:, self.label]


def _cross_encoder_activation(config: Any) -> str | None:
    """The class that sentence-transformers applies to a score, under the key of its newer or its older versions."""
    newer = getattr(config, "sentence_transformers", None) or {}
    return newer.get("activation_fn") or getattr(config, "sbert_ce_default_activation_function", None)
