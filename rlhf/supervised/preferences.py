"""The task of `rlhf train-reward`: logistic regression on a pair's score difference (Bradley–Terry), or on a thumb."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.algorithms.preference_losses import correct_and_decided
from rlhf.chat.messages import with_system_prompt
from rlhf.config.env import FormatSettings, TemplateSettings
from rlhf.config.supervised import RewardConfig
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Prompt
from rlhf.errors import TrainingError, UsageError
from rlhf.metrics.summary import Metrics
from rlhf.reports.mistakes import worst_mistakes
from rlhf.rewards import model_input, trainable_model
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime
from rlhf.session.samples import Sample
from rlhf.supervised.comparisons import Assessment, Comparison, RatedTexts, assess, default_separator, distinct_texts
from rlhf.supervised.length_bias import head_correction, row_weights
from rlhf.supervised.ranking import ranking_warnings
from rlhf.supervised.ratings import rating_of, refuse_one_sided
from rlhf.supervised.records import shortened
from rlhf.supervised.task import PassUnit, Task
from rlhf.utils.seeding import Stream, generator

log = logging.getLogger(__name__)

CENTRING_SAMPLE = 2048  # the training answers whose mean score becomes 0
CORRECTION_SAMPLE = 4096  # the training rows on which the head loses what is left of length


def _refuse_to_save() -> None:
    raise TrainingError("The scores are no longer finite, so no model was saved. Lower learning_rate.")


class Preferences(Task):
    """An answer that is in several pairs of a batch goes through the model only once."""

    config: RewardConfig
    module: trainable_model.RewardModel

    def __init__(self, config: RewardConfig, runtime: Runtime) -> None:
        super().__init__(config, trainable_model.reward_source(config), runtime)
        layouts = model_input.possible_layouts(self.tokenizer)
        if config.layout not in ("auto", *layouts):
            raise UsageError(f"layout is 'chat', but the tokenizer has no chat template. Choose from {layouts}.")
        self.labels = Labels(config.answer_column, config.label_column)
        self._mistakes: list[Sample] = []  # of the latest evaluation
        # Centring subtracts an offset from every score: in the head's bias, or outside the model if it has no bias.
        self.offset_in_bias = 0.0
        self.offset_outside = 0.0

    def encode(self, training: Prompts, held_out: Prompts) -> tuple[list[Any], list[Any]]:
        config = self.config
        source = self.source
        tokenizer = self.tokenizer
        ratings = [rating_of(row, self.labels) for row in training]
        refuse_one_sided(ratings)
        weights = row_weights(ratings, config.length_bias, is_training=True)
        # A model that is a reward model already keeps its layout and separator, unless the settings name others.
        trained_with = getattr(source.config, model_input.TRAINED_WITH, {})
        layout = trained_with.get("layout") if config.layout == "auto" else config.layout
        self._check_rendering(chain(training, held_out), layout or "chat")
        if not (config.branch_from or trainable_model.keeps_head(source, config)) and source.config.num_labels == 1:
            log.info(f"The head of '{config.model}' is replaced. If it is a reward model already, set keep_head.")
        model = source.skeleton()
        trainable_model.set_padding_and_truncation(model, source, config)
        layout = layout or model_input.default_layout(model, tokenizer)
        separator = config.separator
        if separator is None:
            separator = trained_with.get("separator")
        if separator is None:
            separator = default_separator(training, self.labels)
        self.config = config.model_copy(update={"layout": layout, "separator": separator})
        self.encoder = model_input.RewardEncoder(
            model, tokenizer, layout, separator, True, config.system_prompt, config.chat_template_kwargs
        )
        if self.encoder.window <= tokenizer.num_special_tokens_to_add(pair=True) + 1:
            raise UsageError(f"max_length is {self.encoder.window}, which leaves no room for text. Raise it.")
        self.texts = RatedTexts(self.encoder, self.labels, source.vocabulary_size)
        self._held_out = held_out
        held_out_weights = row_weights([rating_of(row, self.labels) for row in held_out], config.length_bias)
        examples = self.texts.add(training, weights, "preferences")
        return examples, self.texts.add(held_out, held_out_weights, "the held-out preferences")

    def load(self) -> None:
        runtime = self.runtime
        loaded = trainable_model.load(self.source, self.config, runtime.dtype, runtime.device, runtime.sharded)
        self.model, self.fingerprint = loaded
        self.module = trainable_model.RewardModel(self.model, self.config, runtime)

    def texts_of(self, example: Comparison) -> list[list[tuple[str, bool]]]:
        return [[(self.tokenizer.decode(self.texts[text]["input_ids"].tolist()), False)] for text in example.texts]

    def _check_rendering(self, rows: Iterable[Prompt], layout: str) -> None:
        """Refuse rows that the chat template cannot render, without making the user wait for the weights."""
        config = self.config
        is_chat = layout == "chat" and self.tokenizer.chat_template
        template_settings = config.model_dump(include=set(TemplateSettings.model_fields))
        encoder = PromptEncoder(
            self.tokenizer, FormatSettings(prompt_format="chat" if is_chat else "text", **template_settings)
        )
        if self.source.is_new_run:
            encoder.refuse_unused_options()
        for row in rows:
            if is_chat:
                row = replace(row, content=with_system_prompt(row.content, config.system_prompt))
                for answer in self.labels.answers_in(row.columns):
                    model_input.rendered(encoder.renderer, row, answer, is_trained_on=True)
            else:
                encoder.refuse_options(row)

    def default_learning_rate(self) -> float:
        if self.encoder.is_decoder or self.config.lora.rank or self.config.top_layers:
            return super().default_learning_rate()
        return 5e-5 * 768 / self.source.config.hidden_size  # BERT-base's learning rate, scaled by the width

    def groups(self, examples: Sequence[Comparison]) -> Sequence[int]:
        """The pairs of a prompt are one group, since they may share answers. Each thumb is a group of its own."""
        return [example.cluster if len(example.texts) == 2 else -1 - index for index, example in enumerate(examples)]

    def units(self, examples: Sequence[Comparison]) -> list[PassUnit]:
        """A unit has as many of a group's comparisons as fit in a micro-batch. Every rank makes the same units."""
        by_group = defaultdict(list)
        for group, example in zip(self.groups(examples), examples, strict=True):
            by_group[group].append(example)
        units = []
        for first, *others in by_group.values():
            units.append(self._unit([first]))
            for comparison in others:
                joined = self._unit([*units[-1].content, comparison])
                if joined.sequences * joined.length <= self.micro_batch.agreed_tokens:
                    units[-1] = joined
                else:
                    units.append(self._unit([comparison]))
        return units

    def _unit(self, comparisons: list[Comparison]) -> PassUnit:
        texts = distinct_texts(comparisons)
        return PassUnit(comparisons, self.texts.longest(texts), len(texts), len(comparisons))

    def _forward(self, texts: Iterable[int], skips_last_layer: bool = False) -> Tensor:
        """`RewardModel.forward` on these texts."""
        inputs = self.encoder.inputs([self.texts[text] for text in texts], self.runtime.device)
        with self.runtime.autocast():
            return self.module(inputs, skips_last_layer)

    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        comparisons: list[Comparison] = [comparison for unit in units for comparison in unit.content]
        rows = {text: row for row, text in enumerate(distinct_texts(comparisons))}
        # A thumb is a comparison with a rival of fixed score, which goes last.
        scores = F.pad(self._forward(rows), (0, 1), value=-self.offset_in_bias)
        first = [rows[c.texts[0]] for c in comparisons]
        second = [rows[c.texts[1]] if len(c.texts) == 2 else -1 for c in comparisons]
        logits = scores[first] - scores[second]
        targets, margins, weights = scores.new_tensor(
            [(c.rating.target, c.rating.margin, c.weight) for c in comparisons]
        ).T
        loss = F.binary_cross_entropy_with_logits(logits - margins, targets, weights, reduction="sum")
        return loss, torch.stack([loss, *correct_and_decided(logits, targets)])

    def step_metrics(self, means: Sequence[float]) -> Metrics:
        loss, correct, decided = means
        return {"loss": loss, "accuracy": correct / decided if decided else None}

    def _measured(self, texts: Sequence[int], skips_last_layer: bool = False) -> np.ndarray:
        """Collective: `_forward` without gradients, on any number of texts."""

        def forward(units: list[PassUnit]) -> list[np.ndarray]:
            return list(self._forward((unit.content for unit in units), skips_last_layer).cpu().numpy())

        return np.array(self.measure([PassUnit(text, self.texts.longest([text])) for text in texts], forward))

    def outputs(self, examples: Sequence[Comparison]) -> list[dict[int, float]]:
        """The rewards of each example's texts."""
        texts = sorted(distinct_texts(examples))
        scores = {
            text: float(raw) - self.offset_outside for text, raw in zip(texts, self._measured(texts), strict=True)
        }
        self._mistakes = [shortened(row) for row in worst_mistakes(self._assess(examples, scores).rows)]
        return [{text: scores[text] for text in example.texts} for example in examples]

    def metrics(self, examples: Sequence[Comparison], outputs: Sequence[dict[int, float]]) -> Metrics:
        return self._assess(examples, {text: score for own in outputs for text, score in own.items()}).metrics

    def _assess(self, examples: Sequence[Comparison], scores: dict[int, float]) -> Assessment:
        return assess(self._held_out, self.labels, examples, scores, lambda score: score + self.offset)

    def samples(self, is_first: bool, is_last: bool) -> list[Sample]:
        """Those of the untrained model are left out, since a new head gives all answers the same score."""
        return [] if is_first else self._mistakes

    @property
    def offset(self) -> float:
        """What turns a score of the saved model into the log-odds of a thumb up."""
        return self.offset_in_bias + self.offset_outside

    def conclude(self, examples: Sequence[Comparison]) -> Metrics:
        """Collective: take any length out of the head, and centre the training answers' scores on 0."""
        texts = sorted(distinct_texts(examples))
        sample = generator(self.config.seed, Stream.CENTRING).permutation(texts)[:CENTRING_SAMPLE].tolist()
        mean = sum(self._measured(sample).tolist()) / len(sample)
        if not math.isfinite(mean):
            self.runtime.gather(_refuse_to_save)  # so that every rank raises, and only one prints
        if self.config.length_bias == "remove":
            shift = self._correct_head(examples, sample)
            mean += shift
            self.offset_in_bias -= shift  # so that a thumb up stays as likely as it was
        bias = trainable_model.last_layer(self.model).bias
        if bias is None:
            self.offset_outside = mean
        else:
            bias.data -= mean
            self.offset_in_bias += mean
        return {"offset": self.offset}

    def _correct_head(self, examples: Sequence[Comparison], centred: list[int]) -> float:
        """Collective. Returns how far that moves the mean score of the `centred` texts."""
        order = generator(self.config.seed, Stream.CENTRING, 1).permutation(len(examples))
        sample = [examples[index] for index in order[:CORRECTION_SAMPLE]]
        texts = sorted({*distinct_texts(sample), *centred})
        inputs = self._measured(texts, skips_last_layer=True)
        head = trainable_model.last_layer(self.model).weight.data[0]

        def correction() -> np.ndarray:
            by_row = [inputs[np.searchsorted(texts, c.texts)] for c in sample]
            return head_correction(head.cpu().numpy(), [c.rating for c in sample], [c.weight for c in sample], by_row)

        change = self.runtime.on_main(correction)  # so that every rank's copy of the head stays the same
        head += head.new_tensor(change)
        return float(inputs[np.searchsorted(texts, centred)].mean(0, dtype=float) @ change)

    def warnings(self, metrics: Metrics) -> dict[str, str]:
        return ranking_warnings(metrics)

    def writer(self) -> Callable[[Path], None]:
        named = self.module.named_parameters()
        weights = {name: sharding.gather_to_main(weight) for name, weight in named if weight.requires_grad}
        return partial(trainable_model.save, self.config, weights, self.fingerprint, self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"in_bias": self.offset_in_bias, "outside": self.offset_outside}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.offset_in_bias = state["in_bias"]
        self.offset_outside = state["outside"]
