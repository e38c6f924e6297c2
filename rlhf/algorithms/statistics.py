"""These statistics select by the mask and never multiply by it, so a NaN at a masked position cannot spread."""

import torch
from torch import Tensor

from rlhf.algorithms.advantages import group_sums

SMALLEST_SPREAD = 1e-4  # TRL's. It also keeps rewards that differ only by rounding from being blown up


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the mask, or 0 if it selects nothing."""
    return masked_sum(values, mask) / mask.sum().clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((values - masked_mean(values, mask)).square(), mask)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the mask, and 0 outside it. All 0 if the values differ only by rounding."""
    precise = values.double()
    spread = masked_variance(precise, mask).sqrt()
    # The threshold is relative, so that the scale of the rewards changes nothing.
    varies = spread > 1e-6 * masked_mean(precise.abs(), mask)
    return torch.where(mask & varies, (precise - masked_mean(precise, mask)) / spread, 0).to(values.dtype)


def divided_by_spread(advantages: Tensor, values: Tensor, groups: Tensor | None = None) -> Tensor:
    """[B] each: divided by the sample standard deviation of `values`, in each row's group or over all rows."""
    groups = torch.zeros(len(values)) if groups is None else groups
    totals, sizes = group_sums(values, groups)
    squares, _ = group_sums((values - totals / sizes).square(), groups)
    return advantages / ((squares / (sizes - 1).clamp(min=1)).sqrt() + SMALLEST_SPREAD)


def explained_variance(predictions: Tensor, targets: Tensor, mask: Tensor) -> float | None:
    """1 − Var(targets − predictions) / Var(targets), or None if the targets are constant."""
    total = masked_variance(targets.double(), mask)
    return float(1 - masked_variance((targets - predictions).double(), mask) / total) if total > 0 else None
