"""The number by which one evaluation counts as better than another, for the best checkpoint and for stopping."""

from collections.abc import Mapping
from typing import Any

from rlhf.metrics.regressions import is_mostly_invalid, without_prefix


def held_out_reward(line: Mapping[str, Any]) -> float | None:
    """An evaluation's reward, with invalid episodes counted as the worst."""
    if "eval/reward/merit" in line:
        return line["eval/reward/merit"]
    return None if is_mostly_invalid(without_prefix(line)) else line.get("eval/reward/mean")


def selection_score(line: Mapping[str, Any], is_supervised: bool) -> float | None:
    """Higher is better."""
    if not is_supervised:
        return held_out_reward(line)
    loss = line.get("eval/loss")
    return None if loss is None else -loss
