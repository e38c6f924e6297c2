"""Measuring KL, and setting its price."""

from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms.losses import log_ratio
from rlhf.algorithms.settings import KLSettings


def _floored(log_probs: Tensor) -> Tensor:
    """A model may rule a token out with −inf, and 0 × inf is NaN."""
    return log_probs.clamp(min=-1e4)


def exact_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """[N, V], [N, V] → [N]: KL(p ‖ q). It is for reports: as a reward, it has the wrong gradient."""
    return torch.linalg.vecdot(log_p.exp(), _floored(log_p) - _floored(log_q)).clamp(min=0)


def entropy(log_p: Tensor) -> Tensor:
    """[N, V] → [N]"""
    return -torch.linalg.vecdot(log_p.exp(), _floored(log_p))


def estimated_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Elementwise, for tokens drawn from p: an unbiased estimate of KL(p ‖ q) that is never negative ("k3")."""
    difference = log_ratio(log_q, log_p)
    return difference.expm1() - difference


class KLController:
    """A fixed coefficient, or with a target the proportional controller of Ziegler et al. 2019, section 2.2."""

    def __init__(self, settings: KLSettings) -> None:
        self.settings = settings
        self.coef = settings.coef

    def update(self, kl_per_sequence: float, episodes: int) -> None:
        if self.settings.target is not None:
            error = min(max(kl_per_sequence / self.settings.target - 1, -0.2), 0.2)
            self.coef *= 1 + error * min(episodes / self.settings.horizon, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.coef = state["coef"]
