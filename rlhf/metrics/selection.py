"""This gives the score by which evaluations are ranked, for the best checkpoint and for early stopping."""

from collections.abc import Mapping
from typing import Any

from rlhf.metrics.regressions import is_mostly_invalid, without_prefix


def held_out_reward(metrics: Mapping[str, Any]) -> float | None:
    """An evaluation's reward, with invalid episodes counted as the worst."""
    if "eval/reward/merit" in metrics:
        return metrics["eval/reward/merit"]
    return None if is_mostly_invalid(without_prefix(metrics)) else metrics.get("eval/reward/mean")


def selection_score(metrics: Mapping[str, Any], is_supervised: bool) -> float | None:
    """Higher is better."""
    if not is_supervised:
        return held_out_reward(metrics)
    loss = metrics.get("eval/loss")
    return None if loss is None else -loss
