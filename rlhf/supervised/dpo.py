"""The task of `rlhf dpo`, which raises the chosen answer's log-ratio above the rejected one's. N is pairs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.algorithms.preference_losses import debiased_targets, ipo_loss, logistic_loss, smoothed_targets
from rlhf.config.supervised import DpoConfig
from rlhf.errors import UsageError
from rlhf.evaluation.statistics import estimate
from rlhf.metrics.summary import Metrics
from rlhf.supervised.implicit_reward import Answer, ImplicitRewardTask, RatedRow
from rlhf.supervised.ranking import Prediction, ranking_metrics
from rlhf.supervised.task import PassUnit


class Pair(NamedTuple):
    cluster: int  # the same for copies of a prompt
    answers: tuple[Answer, ...]  # the chosen and the rejected
    target: float  # the chance that the first wins: 1, or a half for a tie
    margin: float


class Dpo(ImplicitRewardTask):
    config: DpoConfig
    _sft_scale = 0.0  # turns a chosen answer's log-prob into its part of the supervised term, for this step

    def examples_of(self, rows: list[RatedRow], is_training: bool) -> list[Pair]:
        pairs = []
        for row, cluster, answers in rows:
            if len(answers) == 1:
                raise UsageError(
                    f"{row.origin}: DPO needs a chosen and a rejected answer, and this row has one answer with a "
                    "thumb. Use `rlhf kto`, which takes both kinds."
                )
            is_tie = row.columns["tie"]
            pairs.append(Pair(cluster, answers, 0.5 if is_tie else 1.0, 0.0 if is_tie else row.columns["margin"]))
        if is_training and all(pair.target == 0.5 for pair in pairs):
            raise UsageError("Every pair to train on is a tie. Add some that have a winner.")
        return pairs

    def in_step(self, units: Sequence[PassUnit]) -> AbstractContextManager[None]:
        """The supervised term is a mean over the whole batch's chosen tokens, and the loop divides by its pairs."""
        self._sft_scale = -self.config.sft_weight * len(units) / sum(unit.content.answers[0].tokens for unit in units)
        return super().in_step(units)

    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        pairs: list[Pair] = [unit.content for unit in units]
        log_probs, log_ratios, router_losses = self.scores([answer for pair in pairs for answer in pair.answers])
        log_ratios = log_ratios.view(-1, 2)
        gaps = self._gaps(pairs, log_ratios)
        loss = self._losses(pairs, gaps).sum() + self._sft_scale * log_probs[::2].sum()
        is_decided = gaps.new_tensor([pair.target != 0.5 for pair in pairs])
        correct = (gaps.sign() + 1) / 2 * is_decided
        sums = [loss, correct.sum(), is_decided.sum(), *log_ratios.sum(0)]
        return loss + router_losses.sum() / 2, torch.stack(sums)

    def _gaps(self, pairs: Sequence[Pair], log_ratios: Tensor) -> Tensor:
        """[N, 2] → [N]: the chosen answer's log-ratio less the rejected one's."""
        if self.config.loss_type in ("sigmoid_norm", "ipo"):
            log_ratios = log_ratios / log_ratios.new_tensor([[a.tokens for a in pair.answers] for pair in pairs])
        return log_ratios[:, 0] - log_ratios[:, 1]

    def _losses(self, pairs: Sequence[Pair], gaps: Tensor) -> Tensor:
        config = self.config
        targets, margins = gaps.new_tensor([(pair.target, pair.margin) for pair in pairs]).T
        adjust = debiased_targets if config.loss_type == "robust" else smoothed_targets
        targets = adjust(targets, config.label_smoothing)
        if config.loss_type == "ipo":
            return ipo_loss(gaps, targets, config.beta)
        return logistic_loss(config.beta * gaps - margins, targets)

    def step_metrics(self, means: Sequence[float]) -> Metrics:
        loss, correct, decided, chosen, rejected = means
        accuracy = correct / decided if decided else None
        return {"loss": loss, "accuracy": accuracy, "log_ratio_chosen": chosen, "log_ratio_rejected": rejected}

    def evaluate(self, examples: Sequence[Pair]) -> Metrics:
        """The loss leaves out the supervised term, so that it measures only the preferences."""
        beta = self.config.beta
        log_ratios = self.measured_log_ratios([pair.answers for pair in examples]).view(-1, 2)
        gaps = self._gaps(examples, log_ratios)
        predictions = [
            Prediction(cluster, beta * gap, target, margin, chosen.characters - rejected.characters)
            for (cluster, (chosen, rejected), target, margin), gap in zip(examples, gaps.tolist(), strict=True)
        ]
        metrics = ranking_metrics(predictions, (beta * log_ratios).flatten().tolist())
        metrics |= estimate("loss", self._losses(examples, gaps).tolist(), [pair.cluster for pair in examples])
        of_chosen, of_rejected = log_ratios.mean(0).tolist()
        return metrics | {"log_ratio_chosen": of_chosen, "log_ratio_rejected": of_rejected}
