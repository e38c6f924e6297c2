"""The task of `rlhf kto`, which moves an answer's log-ratio above a baseline for a thumb up, and below for one down.

The baseline stands for the KL from the reference. It is the mean log-ratio of answers that are set after other rows'
prompts. Each row keeps its mismatched answer for the whole run, and the mean is over a step's whole batch. So it does
not depend on how the batch is split.
"""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.preference_losses import correct_and_decided, kto_loss
from rlhf.config.supervised import KtoConfig
from rlhf.data.prompts import Prompts
from rlhf.errors import UsageError
from rlhf.metrics.summary import Metrics, mean
from rlhf.supervised.demonstrations import TokenSequence, cut
from rlhf.supervised.implicit_reward import Answer, ImplicitRewardTask, RatedRow
from rlhf.supervised.ranking import Prediction, balanced_accuracy, loss_estimate, ranking_metrics
from rlhf.supervised.ratings import refuse_one_sided
from rlhf.supervised.task import PassUnit
from rlhf.utils.seeding import Stream, generator

log = logging.getLogger(__name__)


class Thumb(NamedTuple):
    cluster: int  # the same for copies of a prompt
    answer: Answer
    is_up: bool
    mismatch: Answer  # another row's answer, after this row's prompt
    row: int

    @property
    def answers(self) -> tuple[Answer]:
        return (self.answer,)


class Kto(ImplicitRewardTask):
    config: KtoConfig
    weights: tuple[float, float]  # of a thumb up and down. They stay out of the settings, so a branch finds its own
    _baseline = 0.0  # of this step

    def examples_of(self, rows: list[RatedRow], source: Prompts, is_training: bool) -> list[Thumb]:
        """A pair counts as a thumb up and a thumb down. A tie does not say whether its answers are good or bad."""
        decided = [rated for rated in rows if not rated.rating.is_tie]
        name = "preferences" if is_training else "the held-out preferences"
        if not decided:
            raise UsageError(f"Every row of {name} is a tie, which KTO cannot use. Add some that have a winner.")
        if ties := len(rows) - len(decided):
            log.warning(f"{name}: {ties} of {len(rows)} rows were dropped: they are ties.")
        thumbs = [
            Thumb(cluster, answer, rating.target == 1 and answer is answers[0], answer, row)
            for _, cluster, answers, rating, row in decided
            for answer in answers
        ]
        if is_training:
            refuse_one_sided(rated.rating for rated in decided)
            frequencies = source.frequencies([thumb.row for thumb in thumbs])
            self._resolve_weights(float(frequencies @ [thumb.is_up for thumb in thumbs]), len(thumbs))
        partners = _partners([thumb.cluster for thumb in thumbs], self.config.seed)
        return [
            thumb._replace(mismatch=self._mismatch(thumb.answer, thumbs[partner].answer))
            for thumb, partner in zip(thumbs, partners, strict=True)
        ]

    def _resolve_weights(self, up: float, total: float) -> None:
        """Each kind gets half of the total weight. With neither weight set, a row's mean weight is 1."""
        config = self.config
        down = total - up
        half = up * (config.desirable_weight or 0) or down * (config.undesirable_weight or 0) or total / 2
        self.weights = config.desirable_weight or half / up, config.undesirable_weight or half / down

    def _mismatch(self, own: Answer, other: Answer) -> Answer:
        prompt = own.texts[0]
        answer = other.texts[0]
        end = prompt.is_action.index(1)
        start = answer.is_action.index(1)
        text = TokenSequence(
            prompt.tokens[:end] + answer.tokens[start:], prompt.is_action[:end] + answer.is_action[start:]
        )
        return self.new_answer(cut([text], self.max_tokens))

    def answer_groups(self, examples: Sequence[Thumb]) -> list[list[Sequence[Answer]]]:
        return [*super().answer_groups(examples), [[thumb.mismatch] for thumb in examples]]

    def _measured_baseline(self, thumbs: Sequence[Thumb]) -> float:
        """Collective. A KL is never negative, though this estimate of it may be."""
        return max(float(self.measured_log_ratios([[thumb.mismatch] for thumb in thumbs]).mean()), 0.0)

    def in_step(self, units: Sequence[PassUnit]) -> AbstractContextManager[None]:
        self._baseline = self._measured_baseline([unit.content for unit in units])
        return super().in_step(units)

    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        thumbs: list[Thumb] = [unit.content for unit in units]
        _, log_ratios, router_losses = self.scores([thumb.answer for thumb in thumbs])
        loss = self._losses(thumbs, log_ratios, self._baseline).sum()
        is_up = log_ratios.new_tensor([thumb.is_up for thumb in thumbs])
        correct, _ = correct_and_decided(log_ratios - self._baseline, is_up)
        sums = [correct, is_up, 1 - is_up, log_ratios * is_up, log_ratios * (1 - is_up)]
        return loss + router_losses.sum(), torch.stack([loss, *map(torch.sum, sums)])

    def _losses(self, thumbs: Sequence[Thumb], log_ratios: Tensor, baseline: float) -> Tensor:
        config = self.config
        is_up = torch.tensor([thumb.is_up for thumb in thumbs], device=log_ratios.device)
        of_up, of_down = self.weights
        weights = [of_up if thumb.is_up else of_down for thumb in thumbs]
        return log_ratios.new_tensor(weights) * kto_loss(log_ratios, is_up, baseline, config.beta)

    def step_metrics(self, means: Sequence[float]) -> Metrics:
        loss, accuracy, up, down, of_up, of_down = means
        return {
            "loss": loss,
            "accuracy": accuracy,
            "log_ratio_chosen": of_up / up if up else None,
            "log_ratio_rejected": of_down / down if down else None,
            "kl_baseline": self._baseline,
        }

    def outputs(self, examples: Sequence[Thumb]) -> list[tuple[float, float]]:
        """Each answer's log-ratio, and the baseline, which they share."""
        baseline = self._measured_baseline(examples)
        return [(ratio, baseline) for ratio in self.measured_log_ratios([thumb.answers for thumb in examples]).tolist()]

    def metrics(self, examples: Sequence[Thumb], outputs: Sequence[tuple[float, float]]) -> Metrics:
        beta = self.config.beta
        baseline = outputs[0][1]
        log_ratios = torch.tensor([ratio for ratio, _ in outputs])
        rated = list(zip(examples, log_ratios.tolist(), strict=True))
        predictions = [Prediction(t.cluster, beta * (ratio - baseline), t.is_up, 0, None) for t, ratio in rated]
        metrics = ranking_metrics(predictions, (beta * log_ratios).tolist()) | balanced_accuracy(predictions)
        losses = self._losses(examples, log_ratios, baseline).tolist()
        return (
            metrics
            | loss_estimate(losses, [thumb.cluster for thumb in examples])
            | {
                "log_ratio_chosen": mean(ratio for thumb, ratio in rated if thumb.is_up),
                "log_ratio_rejected": mean(ratio for thumb, ratio in rated if not thumb.is_up),
                "kl_baseline": baseline,
            }
        )


def _partners(clusters: Sequence[int], seed: int) -> list[int]:
    """For each row another, whose prompt differs unless one prompt has over half of the rows."""
    _, prompts = np.unique(clusters, return_inverse=True)
    ranks = generator(seed, Stream.MISMATCHES).permutation(len(prompts))
    order = np.argsort(ranks[prompts], kind="stable")  # a prompt's rows stand together
    partners = np.empty_like(order)
    partners[order] = np.roll(order, len(order) // 2)
    return partners.tolist()
