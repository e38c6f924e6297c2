"""The KL from the reference, and the coefficient of the KL penalty. `Objective` in objective.py applies the penalty."""

from typing import Any

from torch import Tensor

from rlhf.algorithms.losses import log_ratio
from rlhf.config.algorithm import KLSettings

LOWEST_LOG_PROB = -1e4  # a model may rule a token out with −inf, and 0 × inf is NaN


def kl_and_entropy(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """[N, V], [N, V] → the exact KL(p ‖ q) [N] and the entropy of p [N]. It overwrites its large inputs.

    This KL is only for metrics: as a reward, it has the wrong gradient.
    """
    p = log_p.clamp_(min=LOWEST_LOG_PROB).exp()
    minus_kl = log_q.clamp_(min=LOWEST_LOG_PROB).sub_(log_p).mul_(p).sum(-1)
    return (-minus_kl).clamp(min=0), -log_p.mul_(p).sum(-1)


def entropy(log_p: Tensor) -> Tensor:
    """[N, V] → [N], differentiable."""
    return -(log_p.exp() * log_p.clamp(min=LOWEST_LOG_PROB)).sum(-1)


def estimated_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Elementwise, for tokens drawn from p: an unbiased estimate of KL(p ‖ q) that is never negative ("k3")."""
    difference = log_ratio(log_q, log_p)
    return difference.expm1() - difference


def partly_estimated_kl(log_p: Tensor, log_q: Tensor, top_log_p: Tensor, top_log_q: Tensor, is_top: Tensor) -> Tensor:
    """[N]: KL(p ‖ q), exact on K tokens [N, K], and on the rest estimated from a token [N] that is drawn from p."""
    on_top = top_log_p.exp() * (top_log_p.clamp(min=LOWEST_LOG_PROB) - top_log_q - 1) + top_log_q.exp()
    return on_top.sum(-1).clamp(min=0) + estimated_kl(log_p, log_q).masked_fill(is_top, 0)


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
