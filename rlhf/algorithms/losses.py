"""Per-token losses, elementwise. The learner masks and averages them."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # e²⁰ is far past any clip range, and far short of overflow


def log_ratio(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    return (log_probs - other_log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def clipped_policy_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, cliprange: float) -> Tensor:
    """Minus PPO's surrogate objective (Schulman et al. 2017, equation 7)."""
    ratio = log_ratio(log_probs, old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - cliprange, 1 + cliprange) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """Half the squared error, or that of the value held within `cliprange` of the old one if that is worse."""
    clipped = old_values + (values - old_values).clamp(-cliprange, cliprange)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
