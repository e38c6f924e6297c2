"""Computes digests of what a run depends on. A resume compares them, and so does a report of several runs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.reports.comparability import HELD_OUT, JUDGES, REWARD, START
from rlhf.reports.run import FINGERPRINTS
from rlhf.session.reward_edits import affected_metrics
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk

REFERENCE = "weights for the teacher or reference_model"  # its fingerprint is empty in a run that has neither


class RunIdentity(NamedTuple):
    """What each checkpoint stores to identify its run. The fingerprints' names are stored, so they cannot change."""

    fingerprints: dict[str, str]  # of the data, the tokenizer and the starting weights
    reward_fingerprints: dict[str, str]  # of the reward models and the user's code
    stop_ids: list[int]
    fingerprinted_stop_ids: list[int]  # those in the tokenizer's digest; the others follow from the chat template


def write_fingerprints(folder: RunFolder, identity: RunIdentity) -> None:
    """Write fingerprints.json, which has one digest for each thing that the run's scores depend on."""
    settings = folder.settings
    rewards = settings.get("reward", [])
    code: dict[str, list[str]] = {REWARD: [], JUDGES: []}
    for name, fingerprint in sorted(identity.reward_fingerprints.items()):
        if affected_metrics(name, [""] * len(rewards)) and "evaluators" not in name:
            code[JUDGES if "judges" in name else REWARD].append(fingerprint)
    entries = [*rewards, *settings.get("tools", []), *filter(None, [settings.get("environment")])]
    held_out = [value for name, value in sorted(identity.fingerprints.items()) if name.startswith("held-out")]
    digests = {
        START: _digest(settings["branch_from"]) if settings.get("branch_from") else identity.fingerprints["weights"],
        HELD_OUT: _digest(held_out),
        REWARD: _digest([*map(entry_digest, entries), code[REWARD]]),
        JUDGES: _digest([*map(entry_digest, settings["evaluation"].get("judges", [])), code[JUDGES]]),
    }
    disk.write_text(folder.path / FINGERPRINTS, json.dumps(digests, indent=1))


def tokenizer_digest(tokenizer: Any, stop_ids: Iterable[int], chat: bool) -> str:
    """Digests the vocabulary, the stop ids and the chat template. The rendered template may hold today's date."""
    parts = [tokenizer.get_vocab(), sorted(stop_ids), chat and tokenizer.chat_template]
    return text_digest(json.dumps(parts, sort_keys=True))


def entry_digest(entry: Mapping[str, Any], code: str = "") -> str:
    """Digests a reward's or a hook's stored entry, without its file's folder or the settings that change no score."""
    relevant = {key: value for key, value in entry.items() if key not in ("timeout", "concurrency")}
    return _digest([relevant | {"spec": Path(entry["spec"]).name}, code])


def _digest(value: Any) -> str:
    return text_digest(json.dumps(value, skipkeys=True, default=lambda other: type(other).__name__))


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
