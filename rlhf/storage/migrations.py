"""Migrates a checkpoint's state to the current format. All that is known of older formats is here.

The state is then read strictly: a key that is missing is refused, and never replaced by a fresh value.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from rlhf.errors import UsageError
from rlhf.metrics.selection import selection_score
from rlhf.storage.run_files import Record, records

FORMAT_VERSION = 2
State = dict[str, Any]  # nested dicts of tensors and JSON values


class StrictState(State):
    """A dict of a checkpoint's state, in which a missing key is a UsageError."""

    def __init__(self, values: State, checkpoint: Path) -> None:
        super().__init__(values)
        self.checkpoint = checkpoint

    def __missing__(self, key: str) -> Any:
        raise UsageError(
            f"The checkpoint {self.checkpoint} lacks the key '{key}', so the run cannot go on from it. "
            "Restore a copy of it, or remove it to go on from the one before."
        )


def migrate(state: State, version: int, checkpoint: Path) -> State:
    """Migrates the state in place, and returns it. A state without its tensors must also be without `learner`."""
    if version == 1:
        _from_version_1(state, checkpoint)
    return state


class _MayLackExpertAdapters(StrictState):
    """Version 1 put no adapter on MoE experts. Such an adapter keeps its initial weights, and so adds nothing."""

    def __missing__(self, key: str) -> None:
        if not re.search(r"(experts|(in|out)put_linear)\.(.*\.)?lora_[AB]\.", key):
            super().__missing__(key)


def _from_version_1(state: State, checkpoint: Path) -> None:
    done = state["position"]["iteration"]
    lines = [line for line in records(checkpoint.parent.parent / "metrics.jsonl") if line and line["iteration"] <= done]
    is_supervised = "task" in state
    if is_supervised or not state.keys() & {"hooks", "stopping", "evaluation"}:
        _add_session_state(state, lines)
    logger = state["logger"] = state["journal"]
    logger.setdefault("log_marks", {})
    state["settings"] = logger.pop("settings", "null")
    state["scores"] = state.pop("merits", None) or _scores_from_log(lines, checkpoint, is_supervised)
    state.setdefault("fingerprinted_stop_ids", state["stop_ids"])
    # Version 1 had no fingerprints of connectors, judges or the algorithm. None matches any fingerprint.
    state["reward_fingerprints"] = defaultdict(lambda: None, {} if is_supervised else state["reward_fingerprints"])

    optimizer = state["optimizer"]
    stepped = {name.partition(".")[0] for name in optimizer["adam"]}  # not the policy, during critic warm-up
    unstepped = {name: None for name in optimizer["weights"] if name.partition(".")[0] not in stepped}
    optimizer["adam"] = _MayLackExpertAdapters(optimizer["adam"] | unstepped, checkpoint)
    optimizer["weights"] = _MayLackExpertAdapters(optimizer["weights"], checkpoint)

    evaluation = state["evaluation"]
    state["last_evaluation"] = evaluation["last"]
    evaluation.setdefault("evaluators", [])
    evaluation.setdefault("pass_score", "unknown")
    if is_supervised:
        state["trainer"] = {"concluded": done + (state["position"]["steps"] == 2)}
    if "value_features" in state:
        state["value_hidden_states"] = state["value_features"]
    if batch := _batch_in_progress(state):
        batch["sampled_log_probs"] = batch["log_probs"]


def _batch_in_progress(state: State) -> State | None:
    update = state["learner"]["update"] if "learner" in state else None
    return update and update["batch"]


def _add_session_state(state: State, lines: list[Record]) -> None:
    """A supervised run had no hooks, stopping or evaluation state. Nor had the first runs of `rlhf train`."""
    no_series = {"series": "{}"}
    state["hooks"] = {"logger": no_series, "evaluation_logger": no_series}
    state["hooks"] |= {kind: ["{}"] for kind in ("callbacks", "connectors", "algorithm")}
    tokens = sum(round(line.get("episodes", 0) * line.get("length/mean", 0)) for line in lines)
    state["stopping"] = {"tokens": tokens, "seconds": 0, "best": None, "without_gain": 0, "stop": [None, {}]}
    last = max((line["iteration"] for line in lines if "time/evaluation" in line), default=-1)
    state["evaluation"] = {"last": last, "pending": None, "scores": "{}"}
    if "task" not in state:
        state["health"] |= {"flat_streak": 0, "warnings": [[], [], {}, {}]}
        if batch := _batch_in_progress(state):
            batch["truncated"] = batch["lengths"] < 0  # all false, since such a run never read it


def _scores_from_log(lines: list[Record], checkpoint: Path, is_supervised: bool) -> State:
    """Rebuilds the checkpoints' scores. One whose log line is lost is marked so, since it may have been the best."""
    scores = {line["iteration"]: score for line in lines if (score := selection_score(line, is_supervised)) is not None}
    scores.pop(0, None)
    saved = {int(path.name[-8:]) for path in checkpoint.parent.glob("iteration-" + "[0-9]" * 8) if path <= checkpoint}
    lost = saved - {line["iteration"] for line in lines}
    return {"by_iteration": sorted(scores.items()), "former": [], "lost": sorted(lost)}
