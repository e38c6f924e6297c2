"""Whether a run may use its output folder, and from which checkpoint it goes on. Nothing here writes."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.algorithms.algorithm import defaults_of
from rlhf.algorithms.ppo_grpo_rloo import PPO
from rlhf.config.base import FINGERPRINTED, MAY_CHANGE, as_list
from rlhf.config.rewards import RewardEntry
from rlhf.config.tree import Config, Tree, dotted
from rlhf.errors import UsageError
from rlhf.redaction import masked
from rlhf.rewards.specs import is_url
from rlhf.session.fingerprints import RunIdentity
from rlhf.session.reward_edits import edited, may_fix_a_reward
from rlhf.session.run_folder import DAMAGED, LOCK, RunFolder
from rlhf.storage import checkpoint_format, disk
from rlhf.storage.checkpoint_format import Position
from rlhf.storage.migrations import State
from rlhf.storage.run_files import command_of, model_iteration
from rlhf.storage.run_settings import checkpoint_settings, is_run_folder

log = logging.getLogger(__name__)


def checkpoint_to_resume(folder: RunFolder, config: Tree) -> Path | None:
    """Refuses a folder in which this run would destroy anything."""
    path, found, resume = folder.path, checkpoint_format.saved(folder.checkpoints), folder.settings["resume"]
    if folder.config.is_file() or is_run_folder(path):
        _refuse_to_overwrite(folder, resume, found)
        _refuse_other_settings(folder, bool(found), type(config))
        folder.expect(found)
    elif path.is_dir() and any(item.name != LOCK and not disk.is_leftover(item) for item in path.iterdir()):
        raise UsageError(f"The output folder '{path}' holds files, but no run. Choose an empty or new one.")
    parent = next(place for place in (path, *path.parents) if place.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"Cannot write a run to '{path}': '{parent}' is no writable folder. Change output.")
    if resume == "must" and not found:
        raise UsageError(f"resume is 'must', but '{path}' has no checkpoint. Check output, or use 'auto'.")
    if not found:
        return None
    whole = newest_intact(found, "There is none before it. Restore a copy, or train to another output.")
    folder.damaged = found[found.index(whole) + 1 :]
    return whole


def refuse_another_run(folder: RunFolder, state: State, identity: RunIdentity, iterations: int) -> None:
    """Raise unless a run of this identity and length may go on from this checkpoint's state."""
    position = Position.of_state(state)
    if position.iteration + (position.steps is not None) > iterations:
        more = "" if position.steps is None else " and a part of the next"
        setting = "epochs" if "epochs" in folder.settings else "iterations"
        raise UsageError(
            f"'{folder.path}' has done {position.iteration} iterations{more}. Raise {setting}, or change output."
        )
    for name, fingerprint in identity.fingerprints.items():
        if state["fingerprints"][name] != fingerprint:
            hint = " A loaded model is trained in place, so load it afresh." if name == "weights" else ""
            raise UsageError(
                f"'{folder.path}' holds a run that started from other {name}. "
                f"Choose another output or, to resume, give the same as then.{hint}"
            )
    for name in edited(state["reward_fingerprints"], identity.reward_fingerprints):
        if not folder.settings["allow_reward_edit"] and not (state["reward_failed"] and may_fix_a_reward(name)):
            raise UsageError(
                f"'{folder.path}' holds a run with another reward: {name} has changed. "
                "Choose another output, undo the change, or set allow_reward_edit to go on with it."
            )


def newest_intact(found: list[Path], otherwise: str) -> Path:
    notices: list[str] = []
    for path in reversed(found):
        if (damage := checkpoint_format.damage(path)) is None:
            for notice in notices:
                log.warning(f"{notice} {path.name} is used instead.")
            return path
        notices.append(f"The checkpoint {path} is damaged ({damage}).")
    raise UsageError(f"{' '.join(notices)} {otherwise}")


def _refuse_to_overwrite(folder: RunFolder, resume: str, found: list[Path]) -> None:
    # A run that fell back on an earlier checkpoint is on its way to the same model.
    reached = [*found[-1:], *(folder.checkpoints.glob(f"{DAMAGED}*") if found else ())]
    furthest = max((Position.of(path).iteration for path in reached), default=0)
    # A model whose note is damaged is of the last iteration that was logged.
    logged = (line["iteration"] for line in folder.read("metrics.jsonl", math.inf))
    is_further = folder.model.exists() and (model_iteration(folder.model) or max(logged, default=math.inf)) > furthest
    if resume == "never" or is_further:
        why = "resume is 'never'" if resume == "never" else "its model has no checkpoint to go on from"
        raise UsageError(f"'{folder.path}' already holds a run, and {why}. Choose another output.")


def _refuse_other_settings(folder: RunFolder, has_checkpoint: bool, tree: type[Tree]) -> None:
    # The user may have edited config.yaml, and given it as this run's settings.
    settings = masked(checkpoint_settings(folder.path) or folder.stored_settings())
    if (command := command_of(settings)) != command_of(folder.settings):
        raise UsageError(f"'{folder.path}' holds a run of `rlhf {command}`. Choose another output.")
    stored = _comparable(settings, has_checkpoint, tree)
    free = tree.marked(MAY_CHANGE) | (tree.marked(FINGERPRINTED) if has_checkpoint else {"on_invalid_reward"})
    changes = [
        f"{name} was {stored.get(name)!r} and is now {value!r}"
        for name, value in _comparable(folder.settings, has_checkpoint, tree).items()
        if stored.get(name) != value and name not in free
    ]
    for name, text in () if has_checkpoint else folder.data_files.items():
        if (folder.path / name).exists() and (folder.path / name).read_bytes() != text.encode():
            changes.append(f"the rows of {name} differ")
    if changes:
        raise UsageError(
            f"'{folder.path}' holds a run with other settings: {'; '.join(changes)}. "
            "Choose another output, or resume with the same settings."
        )


def _comparable(settings: Mapping[str, Any], has_checkpoint: bool, tree: type[Tree]) -> dict[str, Any]:
    """Flat, and with each reward's keys apart, so that a message can name the one that differs.

    A setting that the release which stored them did not have counts as its default.
    """
    defaults, entry_defaults = (
        {name: field.get_default(call_default_factory=True) for name, field in kind.leaves()}
        for kind in (tree, RewardEntry)
    )
    if tree is not Config:
        return defaults | dotted(settings)
    flat = defaults | defaults_of(PPO) | dotted(settings)
    entries = flat.pop("reward")
    flat["the number of rewards"] = len(entries)
    for index, entry in enumerate(entries):
        flat |= {
            f"reward[{index}].{key}": value
            for key, value in (entry_defaults | entry).items()
            if key not in RewardEntry.marked(MAY_CHANGE)
        }
    for name in ("critic.model", *(f"reward[{index}].spec" for index in range(len(entries)))):
        if has_checkpoint and Path(flat[name]).is_absolute():  # it knows the content of that file or folder
            flat[name] = Path(flat[name]).name
        elif has_checkpoint and is_url(flat[name]):  # and the address, which may change after a failure
            flat[name] = "a URL"
            flat[name.removesuffix("spec") + "kwargs"] = None
    for name in ("connectors", "evaluation.judges", "tools", "environment", "algorithm"):  # their files may move
        if not isinstance(flat[name], str):
            own = as_list(flat[name])
            flat[name] = [(Path(e["spec"]).name, e["kwargs"], *filter(None, [e.get("name")])) for e in own]
    flat["reducers"] = {name: Path(spec).name for name, spec in flat["reducers"].items()}
    return flat
