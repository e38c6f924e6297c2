"""Turns a current run into one that the first release could have stored."""

import json
from pathlib import Path

from rlhf.storage import disk


def rewrite_state(checkpoint, document):
    (checkpoint / "state.json").write_text(json.dumps(document))
    checksums = json.loads((checkpoint / "checksums.json").read_text())
    checksums["state.json"] = disk.checksum(checkpoint / "state.json")
    (checkpoint / "checksums.json").write_text(json.dumps(checksums))


def as_version_1(run):
    """tests/stored/v1 shows which keys that format has."""
    for checkpoint in Path(run, "checkpoints").iterdir():
        document = json.loads((checkpoint / "state.json").read_text())
        state = document["state"]
        logger = state.pop("logger")
        last = state.pop("last_evaluation")
        state["journal"] = {key: logger[key] for key in ("metrics", "samples")}
        state["optimizer"]["adam"] = {name: moments for name, moments in state["optimizer"]["adam"].items() if moments}
        dropped = ["settings", "scores", "fingerprinted_stop_ids"]
        if "task" in state:
            dropped += ["trainer", "hooks", "stopping", "reward_fingerprints"]
        else:
            state["evaluation"] = {key: state["evaluation"][key] for key in ("pending", "scores")} | {"last": last}
        if "value_hidden_states" in state:
            state["value_features"] = state.pop("value_hidden_states")
        state = {key: value for key, value in state.items() if key not in dropped}
        rewrite_state(checkpoint, document | {"format_version": 1, "state": state})
