"""The task of `rlhf dpo`, which raises the chosen answer's log-ratio above the rejected one's. N is pairs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.algorithms.preference_losses import correct_and_decided, debiased_targets, ipo_loss, smoothed_targets
from rlhf.config.supervised import DpoConfig
from rlhf.data.prompts import Prompts
from rlhf.errors import UsageError
from rlhf.metrics.summary import Metrics
from rlhf.supervised.implicit_reward import ImplicitRewardTask, RatedRow
from rlhf.supervised.ranking import Prediction, loss_estimate, ranking_metrics
from rlhf.supervised.ratings import refuse_one_sided
from rlhf.supervised.task import PassUnit


class Dpo(ImplicitRewardTask):
    config: DpoConfig
    _sft_scale = 0.0  # turns a chosen answer's log-prob into its part of the supervised term, for this step

    def examples_of(self, rows: list[RatedRow], source: Prompts, is_training: bool) -> list[RatedRow]:
        if thumb := next((row for row in rows if row.rating.is_thumb), None):
            raise UsageError(
                f"{thumb.origin}: DPO needs a chosen and a rejected answer, and this row has one answer with a "
                "thumb. Use `rlhf kto`, which takes both kinds."
            )
        if is_training:
            refuse_one_sided(row.rating for row in rows)
        return rows

    def in_step(self, units: Sequence[PassUnit]) -> AbstractContextManager[None]:
        """The supervised term is a mean over the whole batch's chosen tokens, and the loop divides by its pairs."""
        self._sft_scale = -self.config.sft_weight * len(units) / sum(unit.content.answers[0].tokens for unit in units)
        return super().in_step(units)

    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        pairs: list[RatedRow] = [unit.content for unit in units]
        log_probs, log_ratios, router_losses = self.scores([answer for pair in pairs for answer in pair.answers])
        log_ratios = log_ratios.view(-1, 2)
        gaps = self._gaps(pairs, log_ratios)
        loss = self._losses(pairs, gaps).sum() + self._sft_scale * log_probs[::2].sum()
        targets = gaps.new_tensor([pair.rating.target for pair in pairs])
        sums = [loss, *correct_and_decided(gaps, targets), *log_ratios.sum(0)]
        return loss + router_losses.sum() / 2, torch.stack(sums)

    def _gaps(self, pairs: Sequence[RatedRow], log_ratios: Tensor) -> Tensor:
        """[N, 2] → [N]: the chosen answer's log-ratio less the rejected one's."""
        if self.config.loss_type in ("sigmoid_norm", "ipo"):
            log_ratios = log_ratios / log_ratios.new_tensor([[a.tokens for a in pair.answers] for pair in pairs])
        return log_ratios[:, 0] - log_ratios[:, 1]

    def _losses(self, pairs: Sequence[RatedRow], gaps: Tensor) -> Tensor:
        config = self.config
        targets, margins = gaps.new_tensor([(pair.rating.target, pair.rating.margin) for pair in pairs]).T
        adjust = debiased_targets if config.loss_type == "robust" else smoothed_targets
        targets = adjust(targets, config.label_smoothing)
        if config.loss_type == "ipo":
            return ipo_loss(gaps, targets, config.beta)
        # This is equation 7 of Rafailov et al. 2023. It is linear in the target, so `robust` may give one above 1.
        return F.binary_cross_entropy_with_logits(config.beta * gaps - margins, targets, reduction="none")

    def step_metrics(self, means: Sequence[float]) -> Metrics:
        loss, correct, decided, chosen, rejected = means
        accuracy = correct / decided if decided else None
        return {"loss": loss, "accuracy": accuracy, "log_ratio_chosen": chosen, "log_ratio_rejected": rejected}

    def outputs(self, examples: Sequence[RatedRow]) -> list[list[float]]:
        """The log-ratios of each pair's answers."""
        return self.measured_log_ratios([pair.answers for pair in examples]).view(-1, 2).tolist()

    def metrics(self, examples: Sequence[RatedRow], outputs: Sequence[list[float]]) -> Metrics:
        """The loss leaves out the supervised term, so that it measures only the preferences."""
        beta = self.config.beta
        log_ratios = torch.tensor(outputs)
        gaps = self._gaps(examples, log_ratios)
        predictions = [
            Prediction(cluster, beta * gap, rating.target, rating.margin, rating.length_gap)
            for (_, cluster, _, rating, _), gap in zip(examples, gaps.tolist(), strict=True)
        ]
        metrics = ranking_metrics(predictions, (beta * log_ratios).flatten().tolist())
        metrics |= loss_estimate(self._losses(examples, gaps).tolist(), [pair.cluster for pair in examples])
        of_chosen, of_rejected = log_ratios.mean(0).tolist()
        return metrics | {"log_ratio_chosen": of_chosen, "log_ratio_rejected": of_rejected}
