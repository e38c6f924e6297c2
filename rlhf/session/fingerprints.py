"""Digests of what a run depends on. A resume compares them, and so does a report that shows several runs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.report.comparability import HELD_OUT, JUDGES, REWARD, START
from rlhf.report.run import FINGERPRINTS
from rlhf.session.reward_edits import what_changes
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk


class RunIdentity(NamedTuple):
    """What each checkpoint says of its run. Stored runs depend on the fingerprints' names, which messages quote."""

    fingerprints: dict[str, str]  # of the data, the tokenizer and the starting weights
    reward_fingerprints: dict[str, str]  # of the reward models and the user's code
    stop_ids: list[int]
    fingerprinted_stop_ids: list[int]  # any other follows from the chat template


def write_fingerprints(folder: RunFolder, identity: RunIdentity) -> None:
    """Write fingerprints.json, which has one digest for each thing that the run's scores depend on."""
    settings = folder.settings
    rewards = settings.get("reward", [])
    code: dict[str, list[str]] = {REWARD: [], JUDGES: []}
    for name, fingerprint in sorted(identity.reward_fingerprints.items()):
        if what_changes(name, [""] * len(rewards)) and "evaluators" not in name:
            code[JUDGES if "judges" in name else REWARD].append(fingerprint)
    entries = [*rewards, *settings.get("tools", []), *filter(None, [settings.get("environment")])]
    held_out = [value for name, value in sorted(identity.fingerprints.items()) if name.startswith("held-out")]
    digests = {
        START: identity.fingerprints["weights"],
        HELD_OUT: _digest(held_out),
        REWARD: _digest([*map(entry_digest, entries), code[REWARD]]),
        JUDGES: _digest([*map(entry_digest, settings["evaluation"].get("judges", [])), code[JUDGES]]),
    }
    with disk.atomically(folder.path / FINGERPRINTS) as draft:
        draft.write_text(json.dumps(digests, indent=1), encoding="utf-8")


def tokenizer_digest(tokenizer: Any, stop_ids: Iterable[int], chat: bool) -> str:
    """Of the template and not of what it renders, which may hold today's date."""
    parts = [tokenizer.get_vocab(), sorted(stop_ids), chat and tokenizer.chat_template]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def entry_digest(entry: Mapping[str, Any], code: str = "") -> str:
    """Of a reward's or a hook's entry as it is stored. Its file may move."""
    kept = {key: value for key, value in entry.items() if key not in ("timeout", "concurrency")}
    return _digest([kept | {"spec": Path(entry["spec"]).name}, code])


def _digest(value: Any) -> str:
    text = json.dumps(value, skipkeys=True, default=lambda other: type(other).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
