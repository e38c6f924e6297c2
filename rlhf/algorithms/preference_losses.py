"""The losses of DPO and KTO. A log-ratio is log π(answer) − log π_ref(answer), and N is pairs or thumbs.

A target is the chance that the first answer wins, or that the thumb is up.
"""

import torch
from torch import Tensor


def correct_and_decided(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[N], [N] → how many logits have their target's sign, where 0 counts as half, and how many targets are no tie."""
    is_decided = targets != 0.5
    correct = ((logits * (targets - 0.5)).sign() + 1) / 2
    return (correct * is_decided).sum(), is_decided.sum().to(logits.dtype)


def debiased_targets(targets: Tensor, flip_rate: float) -> Tensor:
    """The targets with which the expected loss under flipped labels is the clean one (Chowdhury et al. 2024)."""
    return (targets - flip_rate) / (1 - 2 * flip_rate)


def smoothed_targets(targets: Tensor, flip_rate: float) -> Tensor:
    """The targets of conservative DPO (Mitchell 2023), whose loss has its minimum at a finite gap."""
    return targets * (1 - flip_rate) + (1 - targets) * flip_rate


def ipo_loss(gaps: Tensor, targets: Tensor, beta: float) -> Tensor:
    """[N], [N] → [N]: the squared distance of the log-ratios' gap from ±1 / 2β (Azar et al. 2023, equation 17)."""
    goal = 1 / (2 * beta)
    return targets * (gaps - goal).square() + (1 - targets) * (gaps + goal).square()


def kto_loss(log_ratios: Tensor, is_desirable: Tensor, baseline: float, beta: float) -> Tensor:
    """[N], bool [N] → [N]: one less the value of a gain or loss against the baseline (Ethayarajh et al. 2024)."""
    gains = log_ratios - baseline
    return 1 - torch.sigmoid(beta * torch.where(is_desirable, gains, -gains))
