"""Weights for pairs and thumbs under which an answer's length says nothing about its label.

A logistic regression predicts each label from length alone. A row then weighs as much as the chance of the label that
it did not get. These overlap weights (Li, Morgan and Zaslavsky 2018) balance the labels at each length, as the inverse
of the label's own chance would. But they are bounded, so a rare upset between very unequal answers cannot rule a step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from rlhf.errors import UsageError

KNOTS = (0, 0.25, 0.5, 0.75)  # the quantiles of the lengths at which their effect may bend
RIDGE = 0.5  # keeps the fit finite where length separates the labels, and leaves about a row's worth of imbalance
FEWEST_UPSETS = 0.02  # a smaller share of labels that go against length would be mostly mistakes, with half the weight


class Labelled(NamedTuple):
    lengths: tuple[int, ...]  # of the chosen and the rejected answer, or of the one with a thumb
    target: float  # 1, 0, or 0.5 for a tie
    margin: float = 0.0


def balancing_weights(rows: Sequence[Labelled], is_training: bool) -> list[float]:
    """One for each row. Their mean is 1 over the pairs, and over the thumbs. A tie favours no length, and keeps 1."""
    weights = np.ones(len(rows))
    for answers, fit in ((2, _fit_pairs), (1, _fit_thumbs)):
        indices = [index for index, row in enumerate(rows) if len(row.lengths) == answers and row.target != 0.5]
        if not indices:
            continue
        of_kind = [rows[index] for index in indices]
        logits, importance = fit(of_kind)
        if is_training:
            _refuse_if_length_decides(of_kind, logits, importance)
        weights[indices] = expit(-logits) / expit(-logits).mean()
    return weights.tolist()


def _fit_pairs(pairs: Sequence[Labelled]) -> tuple[np.ndarray, np.ndarray]:
    """Each is [N]: the log-odds of the label given only the lengths, and how much the pair counts in that fit."""
    lengths = np.array([pair.lengths for pair in pairs])
    basis = _basis(lengths)
    features = np.column_stack([np.sign(lengths[:, 0] - lengths[:, 1]), basis[:, 0] - basis[:, 1]])
    importance = 2 * expit([pair.margin for pair in pairs])  # a margin makes a pair pull harder on equal scores
    return _fitted_logits(features, importance), importance


def _fit_thumbs(thumbs: Sequence[Labelled]) -> tuple[np.ndarray, np.ndarray]:
    """As for pairs. Up and down count equally in the fit, so the weights leave the share of thumbs up as it is."""
    is_up = np.array([thumb.target == 1 for thumb in thumbs])
    features = np.column_stack([np.ones(len(thumbs)), _basis(np.array([thumb.lengths[0] for thumb in thumbs]))])
    importance = 0.5 / np.where(is_up, is_up.mean(), 1 - is_up.mean())
    return _fitted_logits(np.where(is_up[:, None], features, -features), importance), importance


def _basis(lengths: np.ndarray) -> np.ndarray:
    """[...] → [..., K]: a linear spline in the standardised logarithm of the length."""
    logs = np.log1p(lengths)
    hinges = np.maximum(logs[..., None] - np.quantile(logs, KNOTS), 0)
    centred = hinges - hinges.reshape(-1, len(KNOTS)).mean(0)
    return centred / logs.std() if np.ptp(lengths) else centred


def _fitted_logits(features: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """[N, K], [N] → [N]: logistic regression, where each row's features are signed so that its label is 1."""

    def loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ coefficients
        loss = RIDGE / 2 * coefficients @ coefficients - importance @ log_expit(logits)
        return loss, RIDGE * coefficients - (importance * expit(-logits)) @ features

    return features @ minimize(loss_and_gradient, np.zeros(features.shape[1]), jac=True, method="BFGS").x


def _refuse_if_length_decides(rows: Sequence[Labelled], logits: np.ndarray, importance: np.ndarray) -> None:
    """Rows about which length says nothing, such as pairs of equal lengths, are enough if they are the majority."""
    predicted = ~np.isclose(logits, 0)
    if predicted.mean() <= 0.5 or np.average(logits[predicted] < 0, weights=importance[predicted]) >= FEWEST_UPSETS:
        return
    if len(rows[0].lengths) == 1:
        cause = f"length alone tells up from down in {(logits > 0).sum()} of the {len(rows)} thumbs to train on"
        remedy = "Add thumbs up and down on answers of like length"
    else:
        gaps = np.array([row.lengths[0] - row.lengths[1] for row in rows])[predicted]
        winner, loser = ("longer", "shorter") if (gaps > 0).mean() > 0.5 else ("shorter", "longer")
        wins = max((gaps > 0).sum(), (gaps < 0).sum())
        cause = f"length alone gives the winner: the {winner} answer wins {wins} of the {len(gaps)} unequal pairs"
        remedy = f"Add pairs that the {loser} answer wins"
    raise UsageError(
        f"length_bias is 'remove', but {cause}. So nothing tells quality from length. {remedy}, or set it to 'keep'."
    )
