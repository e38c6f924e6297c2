"""The losses of DPO and KTO. A log-ratio is log π(answer) − log π_ref(answer), and N is pairs or thumbs."""

import torch
import torch.nn.functional as F
from torch import Tensor


def logistic_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """[N], [N] → [N]: DPO's loss (Rafailov et al. 2023, equation 7). A target is the chance that the first wins."""
    return -targets * F.logsigmoid(logits) - (1 - targets) * F.logsigmoid(-logits)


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
