"""Decides whether a run may use its output folder, and which checkpoint it resumes from. Nothing here writes."""

import logging
import math
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.algorithms.algorithm import defaults_of
from rlhf.algorithms.ppo_grpo_rloo import PPO
from rlhf.config.base import FINGERPRINTED, MAY_CHANGE, Settings, as_list
from rlhf.config.rewards import RewardEntry
from rlhf.config.tree import Config, Tree, dotted
from rlhf.errors import UsageError
from rlhf.redaction import masked
from rlhf.session import checkpoint_format
from rlhf.session.fingerprints import REFERENCE, RunIdentity
from rlhf.session.reward_edits import edited, may_fix_a_reward
from rlhf.session.run_folder import DAMAGED, LOCK, RunFolder
from rlhf.storage import disk
from rlhf.storage.migrations import State
from rlhf.storage.positions import Position, list_checkpoints
from rlhf.storage.run_files import command_of, model_iteration
from rlhf.storage.run_settings import checkpoint_settings, is_run_folder
from rlhf.utils.specs import is_url

log = logging.getLogger(__name__)


def checkpoint_to_resume(folder: RunFolder, config: Tree) -> Path | None:
    """Returns the newest intact checkpoint, or None for a new run. Refuses to overwrite anything."""
    path = folder.path
    checkpoints = list_checkpoints(folder.checkpoints)
    resume = folder.settings["resume"]
    if folder.config.is_file() or is_run_folder(path):
        _refuse_to_overwrite(folder, resume, checkpoints)
        _refuse_other_settings(folder, bool(checkpoints), type(config))
        folder.expect(checkpoints)
    elif path.is_dir() and any(item.name != LOCK and not disk.is_leftover(item) for item in path.iterdir()):
        raise UsageError(f"The output folder '{path}' holds files, but no run. Choose an empty or new one.")
    parent = next(filter(Path.exists, (path, *path.parents)))
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"Cannot write a run to '{path}': '{parent}' is no writable folder. Change output.")
    if not checkpoints:
        if resume == "must":
            raise UsageError(f"resume is 'must', but '{path}' has no checkpoint. Check output, or use 'auto'.")
        return None
    intact = newest_intact(checkpoints, "There is none before it. Restore a copy, or train to another output.")
    folder.damaged = checkpoints[checkpoints.index(intact) + 1 :]
    return intact


def refuse_another_run(folder: RunFolder, state: State, identity: RunIdentity, iterations: int) -> None:
    """Raises unless the checkpoint belongs to a run of this identity, and is not past its last iteration."""
    position = Position.of_state(state)
    begun = position.iteration if position.steps is None else position.iteration + 1
    if begun > iterations:
        more = "" if position.steps is None else " and a part of the next"
        setting = "epochs" if "epochs" in folder.settings else "iterations"
        raise UsageError(
            f"'{folder.path}' has done {position.iteration} iterations{more}. Raise {setting}, or change output."
        )
    for name, fingerprint in identity.fingerprints.items():
        stored = state["fingerprints"].get(name, "") if name == REFERENCE else state["fingerprints"][name]
        if stored != fingerprint:
            hint = " A loaded model is trained in place, so load it afresh." if name == "weights" else _offer(folder)
            raise UsageError(
                f"'{folder.path}' holds a run that started from other {name}. "
                f"Choose another output or, to resume, give the same as then.{hint}"
            )
    for name in edited(state["reward_fingerprints"], identity.reward_fingerprints):
        if not folder.settings["allow_reward_edit"] and not (state["reward_failed"] and may_fix_a_reward(name)):
            raise UsageError(
                f"'{folder.path}' holds a run with another reward: {name} has changed. "
                f"Choose another output, undo the change, or set allow_reward_edit to go on with it.{_offer(folder)}"
            )


def newest_intact(checkpoints: list[Path], otherwise: str) -> Path:
    """Returns the newest undamaged checkpoint. If there is none, the error ends with the advice in `otherwise`."""
    notices: list[str] = []
    for path in reversed(checkpoints):
        if (damage := checkpoint_format.damage(path)) is None:
            for notice in notices:
                log.warning(f"{notice} {path.name} is used instead.")
            return path
        notices.append(f"The checkpoint {path} is damaged ({damage}).")
    raise UsageError(f"{' '.join(notices)} {otherwise}")


def _refuse_to_overwrite(folder: RunFolder, resume: str, checkpoints: list[Path]) -> None:
    # Damaged checkpoints count too: a run that fell back on an earlier one is on its way to the same model.
    reached = [checkpoints[-1], *folder.checkpoints.glob(f"{DAMAGED}*")] if checkpoints else []
    furthest = max((Position.of(path).iteration for path in reached), default=0)
    # If the model's note is damaged, assume that it was saved at the last logged iteration.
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
    changes = list(changed_settings(settings, folder.settings, has_checkpoint, tree).values())
    if not has_checkpoint:  # a checkpoint has the data's fingerprints instead
        changed = folder.changed_data_files()
        changes += [f"the rows of {name} differ" for name in changed if (folder.path / name).exists()]
    if changes:
        raise UsageError(
            f"'{folder.path}' holds a run with other settings: {'; '.join(changes)}. "
            f"Choose another output, or resume with the same settings.{_offer(folder) if has_checkpoint else ''}"
        )


def _offer(folder: RunFolder) -> str:
    return f" To go on from it with the change, give another output and --branch_from {shlex.quote(str(folder.path))}"


def changed_settings(
    then: Mapping[str, Any], now: Mapping[str, Any], has_checkpoint: bool, tree: type[Tree]
) -> dict[str, str]:
    """Describes each setting that differs, and that a resume may not change."""
    stored = _comparable(then, has_checkpoint, tree)
    may_change = tree.marked(MAY_CHANGE) | (tree.marked(FINGERPRINTED) if has_checkpoint else {"on_invalid_reward"})
    return {
        name: f"{name} was {stored.get(name)!r} and is now {value!r}"
        for name, value in _comparable(now, has_checkpoint, tree).items()
        if stored.get(name) != value and name not in may_change
    }


def _comparable(settings: Mapping[str, Any], has_checkpoint: bool, tree: type[Tree]) -> dict[str, Any]:
    """Flattens the settings, down to each reward's keys, so that a message can name the one that differs.

    A setting that the release which stored them did not have counts as its default.
    """
    if tree is not Config:
        return _defaults(tree) | dotted(settings)
    flat = _defaults(tree) | defaults_of(PPO) | dotted(settings)
    entries = flat.pop("reward")
    flat["the number of rewards"] = len(entries)
    for index, entry in enumerate(entries):
        flat |= {
            f"reward[{index}].{key}": value
            for key, value in (_defaults(RewardEntry) | entry).items()
            if key not in RewardEntry.marked(MAY_CHANGE)
        }
    for name in ("critic.model", *(f"reward[{index}].spec" for index in range(len(entries)))):
        if has_checkpoint and Path(flat[name]).is_absolute():  # the checkpoint has a fingerprint of its content
            flat[name] = Path(flat[name]).name
        elif has_checkpoint and is_url(flat[name]):  # a fingerprint covers the URL too, and a failed one may change
            flat[name] = "a URL"
            flat[name.removesuffix("spec") + "kwargs"] = None
    for name in ("connectors", "evaluation.judges", "tools", "environment", "algorithm"):  # their files may move
        if not isinstance(flat[name], str):
            entries = as_list(flat[name])
            flat[name] = [(Path(e["spec"]).name, e["kwargs"], *filter(None, [e.get("name")])) for e in entries]
    flat["reducers"] = {name: Path(spec).name for name, spec in flat["reducers"].items()}
    return flat


def _defaults(settings: type[Settings]) -> dict[str, Any]:
    return {name: field.get_default(call_default_factory=True) for name, field in settings.leaves()}
