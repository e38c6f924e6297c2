"""These losses are per token. The learner masks and averages them."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # e²⁰ is far past any clip range, and far short of overflow


def log_ratio(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    return (log_probs - other_log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def importance_ratio(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor, level: str) -> Tensor:
    """[B, A] → [B, A]: π / π_old of each `token`, or over its episode the geometric mean (`sequence`) or the `product`.

    A shared ratio's gradient goes only to the token at which it stands (GSPO-token, Zheng et al. 2025), so that
    the tokens of an episode may differ in their advantages.
    """
    if level == "token":
        return log_ratio(log_probs, old_log_probs).exp()
    shared = torch.where(mask, log_probs.detach() - old_log_probs, 0).sum(1, keepdim=True)
    shared = shared / mask.sum(1, keepdim=True) if level == "sequence" else shared
    return log_ratio(log_probs - log_probs.detach(), -shared).exp()


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Minus PPO's surrogate objective (Schulman et al. 2017, equation 7), with an ε for each end."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """Half the squared error, or that of the value held within `cliprange` of the old one if that is worse."""
    clipped = old_values + (values - old_values).clamp(-cliprange, cliprange)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def sampling_correction(old_log_probs: Tensor, sampled_log_probs: Tensor) -> Tensor:
    """min(π_old / μ, 2) for each token: truncated importance sampling, for an engine with other rounding."""
    return log_ratio(old_log_probs, sampled_log_probs).exp().clamp(max=2)
