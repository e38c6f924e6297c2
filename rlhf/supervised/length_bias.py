"""Keeps a reward model from paying for length: by weights on its rows, and by a last correction of its head.

A logistic regression predicts each label from length alone. A row then weighs as much as the chance of the label that
it did not get. These overlap weights (Li, Morgan and Zaslavsky 2018) balance the labels at each length, as the inverse
of the label's own chance would. But they are bounded, so a rare upset between very unequal answers cannot rule a step.

Length is so easy to read that the noise of the steps still leaves some of it in the scores, most of all where the
labels are hard to learn. The correction takes that out.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import orth
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from rlhf.errors import UsageError
from rlhf.supervised.ratings import Rating

KNOTS = (0, 0.25, 0.5, 0.75)  # the quantiles of the lengths at which their effect may bend
RIDGE = 0.5  # keeps the fit finite where length separates the labels, and leaves about a row's worth of imbalance
FEWEST_UPSETS = 0.02  # a smaller share of labels that go against length would be mostly mistakes, with half the weight
PROBE_RIDGE = 0.01  # as a share of the mean variance of the head's inputs
FAINTEST_LENGTH = 0.02  # the share of length's variance that a probe must explain, beyond what chance gives it


def row_weights(rows: Sequence[Rating], length_bias: str, is_training: bool = False) -> list[float]:
    """Their mean is 1 over the pairs, and over the thumbs. A tie favours no length, and keeps 1.

    Held-out rows are weighted too, or else the lowest loss would mark the checkpoint that pays most for length.
    """
    if length_bias == "keep":
        return [1.0] * len(rows)
    weights = np.ones(len(rows))
    for is_thumb, fit in ((False, _fit_pairs), (True, _fit_thumbs)):
        indices = [index for index, row in enumerate(rows) if row.is_thumb == is_thumb and not row.is_tie]
        if not indices:
            continue
        of_kind = [rows[index] for index in indices]
        logits, importance = fit(of_kind)
        if is_training and 2 * len(indices) >= sum(not row.is_tie for row in rows):  # or the other kind can teach
            _refuse_if_length_decides(of_kind, logits, importance)
        weights[indices] = expit(-logits) / expit(-logits).mean()
    return weights.tolist()


def head_correction(
    head: np.ndarray, rows: Sequence[Rating], weights: Sequence[float], inputs: Sequence[np.ndarray]
) -> np.ndarray:
    """[H] → [H]: what to add to the last layer, so that over the weighted rows no score gap correlates with length.

    `inputs` are that layer's, [answers, H] for each row. A linear probe reads length from them, and is subtracted.
    """
    differences = np.zeros((len(rows), len(head)))
    lengths = np.zeros((len(rows), 1 + len(KNOTS)))
    shares = np.divide(weights, np.sum(weights))
    if pairs := [index for index, row in enumerate(rows) if not row.is_thumb]:
        differences[pairs] = [inputs[index][0] - inputs[index][1] for index in pairs]
        lengths[pairs] = _length_gaps([rows[index] for index in pairs])
    if thumbs := [index for index, row in enumerate(rows) if row.is_thumb]:
        differences[thumbs] = [inputs[index][0] for index in thumbs]
        lengths[thumbs, 1:] = _basis(np.array([rows[index].lengths[0] for index in thumbs]))
        for values in (differences, lengths):  # a thumb is compared with the average one
            values[thumbs] -= np.average(values[thumbs], axis=0, weights=shares[thumbs])
    scale = np.sqrt(shares)[:, None]
    differences *= scale
    whitened = orth(lengths * scale)
    if not (whitened.size and differences.any()):
        return np.zeros_like(head)
    covariance = differences.T @ differences
    with_length = differences.T @ whitened
    probes = np.linalg.solve(covariance + PROBE_RIDGE * covariance.diagonal().mean() * np.eye(len(head)), with_length)
    explained = with_length.T @ probes
    # A probe that hardly reads length would take quality out in its place. So the inverse of `explained` is damped.
    floor = (FAINTEST_LENGTH + len(explained) / len(rows)) ** 2 * np.eye(len(explained))
    return -probes @ np.linalg.solve(explained @ explained + floor, explained @ (head @ with_length))


def _fit_pairs(pairs: Sequence[Rating]) -> tuple[np.ndarray, np.ndarray]:
    """Each is [N]: the log-odds of the label given only the lengths, and how much the pair counts in that fit."""
    importance = 2 * expit([pair.margin for pair in pairs])  # a margin makes a pair pull harder on equal scores
    return _fitted_logits(_length_gaps(pairs), importance), importance


def _fit_thumbs(thumbs: Sequence[Rating]) -> tuple[np.ndarray, np.ndarray]:
    """As for pairs. Up and down count equally in the fit, so the weights leave the share of thumbs up as it is."""
    is_up = np.array([thumb.target == 1 for thumb in thumbs])
    features = np.column_stack([np.ones(len(thumbs)), _basis(np.array([thumb.lengths[0] for thumb in thumbs]))])
    importance = 0.5 / np.where(is_up, is_up.mean(), 1 - is_up.mean())
    return _fitted_logits(np.where(is_up[:, None], features, -features), importance), importance


def _length_gaps(pairs: Sequence[Rating]) -> np.ndarray:
    """[N, 1 + K]: which answer is longer, and by how much in each function of the basis."""
    lengths = np.array([pair.lengths for pair in pairs])
    basis = _basis(lengths)
    return np.column_stack([np.sign(lengths[:, 0] - lengths[:, 1]), basis[:, 0] - basis[:, 1]])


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


def _refuse_if_length_decides(rows: Sequence[Rating], logits: np.ndarray, importance: np.ndarray) -> None:
    """Rows about which length says nothing, such as pairs of equal lengths, are enough if they are the majority."""
    predicted = ~np.isclose(logits, 0)
    if predicted.mean() <= 0.5 or np.average(logits[predicted] < 0, weights=importance[predicted]) >= FEWEST_UPSETS:
        return
    if rows[0].is_thumb:
        cause = f"length alone tells up from down in {(logits > 0).sum()} of the {len(rows)} thumbs to train on"
        remedy = "Add thumbs up and down on answers of like length"
    else:
        gaps = np.array([row.length_gap for row in rows])[predicted]
        winner, loser = ("longer", "shorter") if (gaps > 0).mean() > 0.5 else ("shorter", "longer")
        wins = max((gaps > 0).sum(), (gaps < 0).sum())
        cause = f"length alone gives the winner: the {winner} answer wins {wins} of the {len(gaps)} unequal pairs"
        remedy = f"Add pairs that the {loser} answer wins"
    raise UsageError(
        f"length_bias is 'remove', but {cause}. So nothing tells quality from length. {remedy}, or set it to 'keep'."
    )
