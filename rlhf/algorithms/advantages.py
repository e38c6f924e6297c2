"""Advantages assign credit to actions. Tensors are [B, A] unless marked, and are padded on the right."""

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016, equation 16). The value after the last action is 0.

    That holds at the length limit too: the score has been paid there, so nothing is left to come.
    """
    values = torch.where(mask, values, 0)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = torch.where(mask, rewards + gamma * next_values - values, 0)
    for step in reversed(range(advantages.shape[1] - 1)):
        advantages[:, step] += gamma * lam * advantages[:, step + 1]
    return advantages


def rewards_to_go(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    return gae(rewards, torch.zeros_like(rewards), mask, gamma, lam=1.0)


def group_sums(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """[B], [B] → for each row, the sum over its group [B] and that group's size [B]."""
    _, group, sizes = groups.unique(return_inverse=True, return_counts=True)
    return values.new_zeros(len(sizes)).index_add(0, group, values)[group], sizes[group]


def mean_of_the_others(values: Tensor, groups: Tensor) -> Tensor:
    """[B], [B] → [B]: the mean over the rest of each row's group, or 0 for a row that is alone.

    Leaving a row out of its own baseline keeps the gradient unbiased (Kool et al. 2019).
    """
    totals, sizes = group_sums(values, groups)
    return (totals - values) / (sizes - 1).clamp(min=1)


def on_last_action(amounts: Tensor, mask: Tensor) -> Tensor:
    """[B] → [B, A]: each row's amount at its last action, and 0 elsewhere."""
    return torch.where(torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1, amounts[:, None], 0)


def leave_one_out(rewards: Tensor, groups: Tensor) -> Tensor:
    """[B], [B] → [B]: each reward less the mean of its group's others, or 0 if invalid episodes have left it alone."""
    has_others = group_sums(rewards, groups)[1] > 1
    return torch.where(has_others, rewards - mean_of_the_others(rewards, groups), 0)
