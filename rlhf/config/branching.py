"""`branch_from` makes the settings of the parent run the defaults of a new one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.config import trust
from rlhf.config.base import path_as_text
from rlhf.errors import UsageError
from rlhf.storage import own_runs
from rlhf.storage.positions import is_checkpoint, list_checkpoints
from rlhf.storage.run_files import command_of
from rlhf.storage.run_settings import DATA_SETTINGS, is_run_folder, read_settings

# These say what to do with one run, or need the consent of whoever starts it.
NOT_INHERITED = ("output", "resume", "allow_reward_edit", "trust_remote_code", "push_to_hub", "hub_private_repo")
# The parent has stored these as its algorithm decided them, or as only that one reads them.
OF_THE_ALGORITHM = ("kl.placement", "whiten_advantages", "loss_aggregation", "importance_sampling_level", "teacher")
ONLY_OF_PPO = ("critic.", "gamma", "lam")


Settings = Mapping[str, Any]


def stored_for_branch(given: Mapping[str, Any], command: str) -> tuple[Path, Path, dict[str, Any]]:
    """The checkpoint to branch from, and the folder and settings of the run that gives the defaults.

    That is the parent or, once the branch has a checkpoint, the branch itself. Its parent may then move on, or go.
    """
    source = Path(path_as_text(given["branch_from"])).resolve()
    output = given.get("output") and Path(path_as_text(given["output"])).resolve()
    parent = source.parents[1] if is_checkpoint(source) else source
    if output and output.is_relative_to(parent):
        raise UsageError(f"A branch leaves its parent as it is, and output is within '{parent}'. Choose another.")
    if output and list_checkpoints(output / "checkpoints"):
        own = read_settings(output)
        began_at = own.get("branch_from") and Path(own["branch_from"])
        if not (began_at and _is_in(began_at, source)):
            raise UsageError(f"'{output}' holds a run that is no branch of '{source}'. Choose another output.")
        return began_at, output, own
    checkpoints = [source] if is_checkpoint(source) else list_checkpoints(source / "checkpoints")
    if not (checkpoints and checkpoints[-1].is_dir() and is_run_folder(parent)):
        raise UsageError(
            f"branch_from is '{source}', which is neither a run folder with a checkpoint, nor a checkpoint in one. "
            "Check the path. To start from a model's weights alone, give it as model."
        )
    stored = read_settings(parent)
    if command_of(stored) != command:
        raise UsageError(f"'{parent}' is a run of `rlhf {command_of(stored)}`. To start from it, give it as model.")
    return checkpoints[-1], parent, stored


def _is_in(checkpoint: Path, source: Path) -> bool:
    """Whether `source` is that checkpoint or its run. A run that has moved is known by its name."""
    run = checkpoint.parents[1]
    if run.exists():
        return source in (checkpoint, run)
    return source.parts[-3:] == checkpoint.parts[-3:] or source.name == run.name


def inherited(given: Mapping[str, Any], folder: Path, stored: Settings, flat: Settings) -> dict[str, Any]:
    """Those of the run's settings that count beside the `given` ones. `flat` has the `stored` ones by dotted name."""
    dropped = {*NOT_INHERITED, *given}
    if given.get("algorithm", flat.get("algorithm")) != flat.get("algorithm"):
        dropped.update(OF_THE_ALGORITHM, (name for name in flat if name.startswith(ONLY_OF_PPO)))
        dropped.update(["group_size"] if flat.get("group_size") == 1 else [])
    kept = {name: value for name, value in flat.items() if name not in dropped}
    is_trusted = trust.is_given(given) or own_runs.is_own(folder, stored)
    if not is_trusted and (requests := [*trust.requests_in(kept), *_reads_outside(kept, folder, stored)]):
        raise trust.refusal(str(folder), requests)
    return kept


def _reads_outside(kept: Settings, folder: Path, stored: Settings) -> list[str]:
    """A run of the first release (it has no `encoding`) cannot be shown to be the user's, and would always ask."""
    sources = {name: kept[name] for name in DATA_SETTINGS if kept.get(name) and "encoding" in stored}
    outside = (name for name, source in sources.items() if Path(str(source)).parent != folder)
    return [f"read {sources[name]!r:.300} ({name})" for name in outside]
