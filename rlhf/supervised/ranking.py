"""A reward model's held-out metrics: its accuracy, its calibration and its bias towards length."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from rlhf.evaluation.statistics import estimate, share_interval
from rlhf.metrics.summary import Metrics, mean

BALANCED = "balanced_accuracy"
CALIBRATION_BINS = 10


class Prediction(NamedTuple):
    """What the reward model makes of one pair or thumb."""

    cluster: int  # the same for copies of a prompt
    logit: float  # the log-odds that the first answer wins, or that the thumb is up
    target: float  # what the label says: 1, 0, or 0.5 for a tie
    margin: float
    length_gap: int | None  # the first answer's characters less the second's; None for a thumb
    weight: float = 1.0  # of its loss

    @property
    def loss(self) -> float:
        odds = self.logit - self.margin
        return -self.weight * float(self.target * log_expit(odds) + (1 - self.target) * log_expit(-odds))

    def agrees_with(self, direction: float) -> float:
        """1 if the logit has the sign of `direction`, 0 if it has the other, and 0.5 for equal scores."""
        return float(np.sign(self.logit * direction) + 1) / 2

    @property
    def correct(self) -> float:
        return self.agrees_with(self.target - 0.5)


def loss_estimate(losses: Sequence[float], clusters: Sequence[Hashable]) -> Metrics:
    """The interval of losses that are never negative stops at 0."""
    metrics = estimate("loss", losses, clusters)
    if metrics["loss_low"] and min(losses) >= 0:
        metrics["loss_low"] = max(metrics["loss_low"], 0.0)
    return metrics


def ranking_metrics(predictions: Sequence[Prediction], scores: Sequence[float]) -> Metrics:
    """Ties count only in the loss. `scores` has one for each distinct answer."""

    def accuracy(key: str, subset: Sequence[Prediction]) -> Metrics:
        return estimate(key, [p.correct for p in subset], [p.cluster for p in subset], share_interval)

    decided = [p for p in predictions if p.target != 0.5 and np.isfinite(p.logit)]
    clusters = [p.cluster for p in predictions]
    metrics = accuracy("accuracy", decided) | loss_estimate([p.loss for p in predictions], clusters)

    # The expected calibration error (Guo et al. 2017) is over equal bins of the confidence from a half to 1.
    confidence = expit(np.abs([p.logit for p in decided]))
    bins = np.minimum((2 * confidence - 1) * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    overconfidence = np.bincount(bins, confidence - [p.correct for p in decided])
    metrics["confidence"] = mean(confidence)
    metrics["calibration_error"] = float(np.abs(overconfidence).sum() / len(decided)) if decided else None

    thumbs = [p.target for p in decided if p.length_gap is None]
    if len(thumbs) < len(decided):
        unequal = [(p, p.length_gap) for p in decided if p.length_gap]
        metrics |= accuracy("accuracy_longer", [p for p, gap in unequal if gap > 0])
        metrics |= accuracy("accuracy_shorter", [p for p, gap in unequal if gap < 0])
        metrics["longer_by_label"] = mean(gap > 0 for _, gap in unequal)
        metrics["longer_by_model"] = mean(p.agrees_with(gap) for p, gap in unequal)
    if thumbs:
        metrics["thumbs_up"] = mean(thumbs)
    return metrics | {
        "score_mean": float(np.mean(scores)),
        "score_std": float(np.std(scores)),
        "rows": len(predictions),
        "prompts": len(set(clusters)),
    }


def balanced_accuracy(thumbs: Sequence[Prediction]) -> Metrics:
    """The mean of the accuracies on the thumbs up and down. A fixed guess gets a half, however rare one kind is."""
    share = mean(thumb.target for thumb in thumbs) or 0
    if share in (0, 1):
        return estimate(BALANCED, [], [])
    credits = [0.5 + (thumb.correct - 0.5) / 2 / (share if thumb.target else 1 - share) for thumb in thumbs]
    metrics = estimate(BALANCED, credits, [thumb.cluster for thumb in thumbs])
    return {key: value and min(max(value, 0), 1) for key, value in metrics.items()}


def chance_warning(metrics: Metrics, remedy: str) -> dict[str, str]:
    """By its topic, if the model is no better than a guess."""
    key = BALANCED if metrics.get(BALANCED) is not None else "accuracy"
    lower_bound = metrics[f"{key}_low"]
    thumbs_up = None if key == BALANCED else metrics.get("thumbs_up")
    guess = 0.5 if thumbs_up is None or "longer_by_label" in metrics else max(thumbs_up, 1 - thumbs_up)
    if lower_bound is None or lower_bound > guess:
        return {}
    if guess == 1:
        return {"chance": "The held-out thumbs are all alike, so the accuracy on them says nothing. Hold out more."}
    accuracy = f"The held-out {key.replace('_', ' ')}, {metrics[key]:.0%},"
    return {"chance": f"{accuracy} is not clearly above the {guess:.0%} of a fixed guess. {remedy}"}


def ranking_warnings(metrics: Metrics) -> dict[str, str]:
    """By topic: that a reward model is no better than a guess, and that it prefers length."""
    warnings = chance_warning(metrics, "Add data, or try a larger model, before you train a policy on this reward.")
    if (metrics.get("longer_by_model") or 0) > 0.5 and (metrics.get("accuracy_shorter_high") or 1) < 0.5:
        warnings["length"] = (
            f"The model prefers the longer answer in {metrics['longer_by_model']:.0%} of the held-out pairs, and is "
            f"right in {metrics['accuracy_shorter']:.0%} of those that the shorter one won. A policy will learn to "
            "write more: train with length_bias 'remove', or add the connector rlhf:LengthPenalty."
        )
    return warnings
