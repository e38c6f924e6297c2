"""fingerprints.json: what a run's scores depend on, by which a report tells whether two runs can be compared."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.report.comparability import HELD_OUT, JUDGES, REWARD, START
from rlhf.report.run import FINGERPRINTS
from rlhf.session.reward_edits import what_changes
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk
from rlhf.storage.checkpoint_format import State


def write_fingerprints(folder: RunFolder, header: State) -> None:
    """`header` is that of the run's checkpoints."""
    settings, of_start = folder.settings, header["fingerprints"]
    rewards = settings.get("reward", [])
    code: dict[str, list[str]] = {REWARD: [], JUDGES: []}
    for name, fingerprint in sorted(header.get("reward_fingerprints", {}).items()):
        if what_changes(name, [""] * len(rewards)) and "evaluators" not in name:
            code[JUDGES if "judges" in name else REWARD].append(fingerprint)
    entries = [*rewards, *settings.get("tools", []), *filter(None, [settings.get("environment")])]
    found = {
        START: of_start["weights"],
        HELD_OUT: _digest([value for name, value in sorted(of_start.items()) if name.startswith("held-out")]),
        REWARD: _digest([*map(entry_digest, entries), code[REWARD]]),
        JUDGES: _digest([*map(entry_digest, settings["evaluation"].get("judges", [])), code[JUDGES]]),
    }
    with disk.atomically(folder.path / FINGERPRINTS) as draft:
        draft.write_text(json.dumps(found, indent=1), encoding="utf-8")


def entry_digest(entry: Mapping[str, Any], code: str = "") -> str:
    """Of a reward's or a hook's entry as it is stored. Its file may move."""
    kept = {key: value for key, value in entry.items() if key not in ("timeout", "concurrency")}
    return _digest([kept | {"spec": Path(entry["spec"]).name}, code])


def _digest(value: Any) -> str:
    text = json.dumps(value, skipkeys=True, default=lambda other: type(other).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
