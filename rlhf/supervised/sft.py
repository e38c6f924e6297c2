"""The task of `rlhf sft`, whose loss is the mean negative log-likelihood of the assistant's tokens."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from rlhf.config.supervised import SftConfig
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts
from rlhf.metrics.summary import Metrics
from rlhf.runtime.processes import Runtime
from rlhf.supervised.demonstrations import Demonstration, encode_demonstrations
from rlhf.supervised.language_model import LanguageModelTask
from rlhf.supervised.ranking import loss_estimate
from rlhf.supervised.task import PassUnit


class Sft(LanguageModelTask):
    def __init__(self, config: SftConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.answer_column = Labels(config.answer_column).answer

    def encode(self, training: Prompts, held_out: Prompts) -> tuple[list[Any], list[Any]]:
        encode = partial(encode_demonstrations, column=self.answer_column, encoder=self.encoder, limit=self.max_tokens)
        examples = encode(training, name="data")
        held_out_examples = encode(held_out, name="the held-out data")
        for example in examples + held_out_examples:
            self.refuse_unknown_tokens(example.texts, example.origin)
        self.note_rows(training, held_out, [text for example in examples for text in example.texts])
        return examples, held_out_examples

    def texts_of(self, example: Demonstration) -> list[list[tuple[str, bool]]]:
        return list(map(self.in_pieces, example.texts))

    def units(self, examples: Sequence[Demonstration]) -> list[PassUnit]:
        return [
            PassUnit(text, len(text.tokens), 1, sum(text.is_action)) for example in examples for text in example.texts
        ]

    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        losses, router_losses = self.token_losses([unit.content for unit in units])
        return (losses + router_losses).sum(), losses.sum()[None]

    def outputs(self, examples: Sequence[Demonstration]) -> list[list[float]]:
        """The loss of each trained token."""

        def by_unit(units: list[PassUnit]) -> list[list[float]]:
            losses, _ = self.token_losses([unit.content for unit in units])
            return [part.tolist() for part in losses.cpu().split([unit.loss_terms for unit in units])]

        by_text = iter(self.measure(self.units(examples), by_unit))
        return [[loss for _ in example.texts for loss in next(by_text)] for example in examples]

    def metrics(self, examples: Sequence[Demonstration], outputs: Sequence[list[float]]) -> Metrics:
        losses = list(chain(*outputs))
        clusters = [example.cluster for example, own in zip(examples, outputs, strict=True) for _ in own]
        return loss_estimate(losses, clusters) | {"tokens": len(clusters), "prompts": len(set(clusters))}
