"""A reward model's held-out scores → its accuracy, its calibration, and how much of it is length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from rlhf.evaluation.statistics import estimate, share_interval
from rlhf.metrics.summary import Metrics, mean

BINS = 10


class Judgement(NamedTuple):
    cluster: int
    lead: float  # the log-odds that the first answer wins, or that the thumb is up
    target: float  # what the label says: 1, 0, or 0.5 for a tie
    margin: float
    longer: int | None  # by how many characters the first answer is; None for a thumb

    @property
    def right(self) -> float:
        """Equal scores count half."""
        return float(np.sign(self.lead * (self.target - 0.5)) + 1) / 2

    @property
    def loss(self) -> float:
        odds = self.lead - self.margin
        return -float(self.target * log_expit(odds) + (1 - self.target) * log_expit(-odds))


def ranking_metrics(judgements: Sequence[Judgement], scores: Sequence[float]) -> Metrics:
    """Ties count only in the loss."""
    decided = [judgement for judgement in judgements if judgement.target != 0.5 and np.isfinite(judgement.lead)]
    unequal, thumbs = [j for j in decided if j.longer], [j for j in decided if j.longer is None]

    def accuracy(key: str, some: Sequence[Judgement]) -> Metrics:
        return estimate(key, [j.right for j in some], [j.cluster for j in some], share_interval)

    line = accuracy("accuracy", decided)
    line |= estimate("loss", [j.loss for j in judgements], [j.cluster for j in judgements])
    line |= _calibration(decided)
    if len(thumbs) < len(decided):
        line |= accuracy("accuracy_longer", [j for j in unequal if (j.longer or 0) > 0])
        line |= accuracy("accuracy_shorter", [j for j in unequal if (j.longer or 0) < 0])
        line["longer_by_label"] = mean((j.longer or 0) > 0 for j in unequal)
        line["longer_by_model"] = mean((np.sign(j.lead * (j.longer or 0)) + 1) / 2 for j in unequal)
    if thumbs:
        line["thumbs_up"] = mean(j.target for j in thumbs)
    line |= {"score_mean": float(np.mean(scores)), "score_std": float(np.std(scores))}
    return line | {"rows": len(judgements), "prompts": len({j.cluster for j in judgements})}


def _calibration(decided: Sequence[Judgement]) -> Metrics:
    """The expected calibration error (Guo et al. 2017), over equal bins of the confidence from a half to 1."""
    confidence, right = expit(np.abs([j.lead for j in decided])), np.array([j.right for j in decided])
    bins = np.minimum((2 * confidence - 1) * BINS, BINS - 1).astype(int)
    error = float(np.abs(np.bincount(bins, confidence - right)).sum() / len(decided)) if decided else None
    return {"confidence": mean(confidence), "calibration_error": error}


def ranking_verdicts(figures: Metrics) -> dict[str, str]:
    low, up, accuracy = figures["accuracy_low"], figures.get("thumbs_up"), figures["accuracy"]
    guess = 0.5 if up is None or "longer_by_label" in figures else max(up, 1 - up)
    warnings = {}
    if low is not None and low <= guess:
        warnings["chance"] = (
            f"The held-out accuracy, {accuracy:.0%}, is not clearly above the {guess:.0%} of a fixed guess. "
            "Add data, or try a larger model, before you train a policy on this reward."
        )
    if (figures.get("longer_by_model") or 0) > 0.5 and (figures.get("accuracy_shorter_high") or 1) < 0.5:
        warnings["length"] = (
            f"The model prefers the longer answer in {figures['longer_by_model']:.0%} of the held-out pairs, and is "
            f"right in {figures['accuracy_shorter']:.0%} of those that the shorter one won. A policy will learn to "
            "write more: add the connector rlhf:LengthPenalty."
        )
    return warnings
