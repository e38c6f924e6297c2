"""What DPO and KTO share. Each trains on the log-ratio log π(answer) − log π_ref(answer), of which β times is a reward.

The reference is the model before the first step, or a `reference_model`. Its log-probs are computed then, once, and a
checkpoint holds them. So no second model is in memory during the training.
"""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf.chat.messages import as_messages
from rlhf.config.supervised import ImplicitRewardConfig
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts
from rlhf.errors import UsageError
from rlhf.metrics.summary import Metrics
from rlhf.models import pretrained
from rlhf.models.other_model import source_beside
from rlhf.models.policy import Policy
from rlhf.models.trainable_weights import default_learning_rate
from rlhf.runtime.processes import Runtime
from rlhf.supervised.demonstrations import TokenSequence, cut, encode_row, warn_of_bare_joints
from rlhf.supervised.language_model import LanguageModel, LanguageModelTask
from rlhf.supervised.ranking import chance_warning
from rlhf.supervised.ratings import Rating, rating_of
from rlhf.supervised.task import PassUnit

log = logging.getLogger(__name__)

# Both losses can be lowered by making every answer unlikely, which large steps do first.
SHARE_OF_RL_LEARNING_RATE = 0.2


class Answer(NamedTuple):
    number: int  # its place among the reference's log-probs
    texts: list[TokenSequence]  # several if the template rewrites the earlier turns of an answer that uses tools

    @property
    def tokens(self) -> int:
        return sum(sum(text.is_action) for text in self.texts)


class RatedRow(NamedTuple):
    origin: str
    cluster: int  # the same for copies of a prompt
    answers: tuple[Answer, ...]  # the chosen and the rejected, or the one with a thumb
    rating: Rating
    row: int


class AnswerScores(NamedTuple):
    """Each is [answers]."""

    log_probs: Tensor
    log_ratios: Tensor
    router_losses: Tensor


class ImplicitRewardTask(LanguageModelTask):
    """Each of its examples has `answers`, which go through the model together."""

    config: ImplicitRewardConfig
    state_is_of_the_data = True

    def __init__(self, config: ImplicitRewardConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        # Past LongRoPE's switch, one answer's length would change the other's log-probs.
        self.max_tokens = min(
            filter(None, [self.max_tokens, pretrained.longrope_switch(self.source.config)]), default=None
        )
        self.labels = Labels(config.answer_column, config.label_column)
        self._answer_count = 0
        self._other: LanguageModel | None = None  # the `reference_model`, from `load` until `begin` has used it
        self.other_source = None
        if config.reference_model is not None:
            self.other_source = source_beside(self.source, config.reference_model, "reference_model")
            self.max_tokens = min(filter(None, [self.max_tokens, self.other_source.context_length]), default=None)
        self._reference: Tensor | None = None  # [answers]: the log-probs

    @abstractmethod
    def examples_of(self, rows: list[RatedRow], source: Prompts, is_training: bool) -> list[Any]: ...

    def answer_groups(self, examples: Sequence[Any]) -> list[list[Sequence[Answer]]]:
        """The lists for which an evaluation calls `measured_log_ratios`.

        The reference is scored in the same micro-batches, so that the untrained model's log-ratios are exactly 0.
        """
        return [[example.answers for example in examples]]

    def encode(self, training: Prompts, held_out: Prompts) -> tuple[list[Any], list[Any]]:
        examples = self.examples_of(self._encode(training, "preferences"), training, is_training=True)
        held_out_rows = self._encode(held_out, "the held-out preferences")
        held_out_examples = self.examples_of(held_out_rows, held_out, is_training=False)
        answers = (answer for example in examples for answer in example.answers)
        self.note_rows(training, held_out, [text for answer in answers for text in answer.texts])
        return examples, held_out_examples

    def load(self) -> None:
        if self.other_source:
            other = Policy(self.other_source, self.config.micro_batch_tokens, self.runtime)
            self.reference_fingerprint = other.fingerprint
            self._other = LanguageModel(other.network, gradient_checkpointing=False)
        super().load()

    def texts_of(self, example: Any) -> list[list[tuple[str, bool]]]:
        return [self.in_pieces(text) for answer in example.answers for text in answer.texts]

    def new_answer(self, texts: list[TokenSequence]) -> Answer:
        self._answer_count += 1
        return Answer(self._answer_count - 1, texts)

    def _encode(self, rows: Prompts, name: str) -> list[RatedRow]:
        limit = self.max_tokens
        encoded = []
        truncated = 0
        for index, (row, cluster) in enumerate(zip(rows, rows.clusters(), strict=True)):
            answers = [as_messages(answer, "assistant") for answer in self.labels.answers_in(row.columns)]
            wholes = [encode_row(row, answer, self.encoder, limit, is_rated=True) for answer in answers]
            kept = [cut(whole, limit) for whole in wholes]
            self.refuse_unknown_tokens(list(chain(*kept)), row.origin)
            if all(kept) and kept[:1] != kept[1:]:
                truncated += kept != wholes
                numbered = tuple(map(self.new_answer, kept))
                encoded.append(RatedRow(row.origin, cluster, numbered, rating_of(row, self.labels), index))
        cause = f"within max_length ({limit}), an answer has no token or a pair's two are the same"
        if not encoded:
            raise UsageError(f"No row of {name} is left: {cause}. Raise max_length.")
        if dropped := len(rows) - len(encoded):
            log.warning(f"{name}: {dropped} of {len(rows)} rows were dropped: {cause}.")
        if truncated:
            log.warning(f"{name}: {truncated} of {len(rows)} rows lost the end of an answer to max_length ({limit}).")
        warn_of_bare_joints([(row, self.labels.answers_in(row.columns)[0]) for row in rows[:100]], self.encoder, name)
        return encoded

    def default_learning_rate(self) -> float:
        return SHARE_OF_RL_LEARNING_RATE * default_learning_rate(self.source, self.config, from_rewards=True)

    def begin(self, *data_sets: Sequence[Any]) -> None:
        if self._reference is None:
            lists = [groups for examples in data_sets for groups in self.answer_groups(examples)]
            log.info(f"Scoring {sum(map(len, chain(*lists))):,} answers with the reference.")
            reference = torch.zeros(self._answer_count)
            for groups in lists:
                reference[_numbers(chain(*groups))] = self._measured_log_probs(groups, self._other)
            self._reference = reference
        self._other = None

    def units(self, examples: Sequence[Any]) -> list[PassUnit]:
        return [_unit(example, example.answers) for example in examples]

    def scores(self, answers: Sequence[Answer]) -> AnswerScores:
        """One differentiable pass."""
        log_probs, router_losses = self._forward(answers)
        return AnswerScores(log_probs, log_probs - self._reference_of(answers).to(log_probs.device), router_losses)

    def measured_log_ratios(self, groups: Sequence[Sequence[Answer]]) -> Tensor:
        """Collective: [answers], in order, on the CPU."""
        return self._measured_log_probs(groups) - self._reference_of(list(chain(*groups)))

    def _reference_of(self, answers: Sequence[Answer]) -> Tensor:
        assert self._reference is not None
        return self._reference[_numbers(answers)]

    def _measured_log_probs(self, groups: Sequence[Sequence[Answer]], module: LanguageModel | None = None) -> Tensor:
        def by_unit(units: list[PassUnit]) -> list[list[float]]:
            log_probs, _ = self._forward([answer for unit in units for answer in unit.content], module)
            return [part.tolist() for part in log_probs.cpu().split([len(unit.content) for unit in units])]

        return torch.tensor(list(chain(*self.measure([_unit(group, group) for group in groups], by_unit))))

    def _forward(self, answers: Sequence[Answer], module: LanguageModel | None = None) -> tuple[Tensor, Tensor]:
        """Each answer's log-prob, and its mean router loss."""
        losses, router_losses = self.token_losses([text for answer in answers for text in answer.texts], module)
        sizes = [answer.tokens for answer in answers]
        log_probs = torch.stack([-part.sum() for part in losses.split(sizes)])
        return log_probs, torch.stack([part.mean() for part in router_losses.split(sizes)])

    def warnings(self, metrics: Metrics) -> dict[str, str]:
        return chance_warning(metrics, "Raise learning_rate or epochs, or add data.")

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self._reference}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reference = state["reference"].clone()


def _numbers(answers: Iterable[Answer]) -> list[int]:
    return [answer.number for answer in answers]


def _unit(content: Any, answers: Sequence[Answer]) -> PassUnit:
    lengths = [len(text.tokens) for answer in answers for text in answer.texts]
    return PassUnit(content, max(lengths), len(lengths))
