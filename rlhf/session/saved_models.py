"""Lets a run folder, a checkpoint or a `Result` stand wherever a model is asked for."""

import glob
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf.config.base import Settings
from rlhf.config.hooks import HookEntry
from rlhf.config.model import MODELS, CriticSettings
from rlhf.config.tree import SettingsClass
from rlhf.errors import TrainingError, UsageError
from rlhf.models.loading import has_checkpoint
from rlhf.runtime.processes import Runtime
from rlhf.session.checkpoint_format import CHECKSUMS
from rlhf.session.export import find_checkpoint, run_folder_of, write_checkpoint_model
from rlhf.session.model_folder import damage as damage_of
from rlhf.session.result import Result
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk
from rlhf.storage.positions import is_checkpoint
from rlhf.storage.run_settings import is_run_folder

log = logging.getLogger(__name__)

NAMES = (*MODELS, "tokenizer", "chat_template", "spec")  # of the settings that take a model's folder, in any group


def with_saved_models(settings: SettingsClass, runtime: Runtime | None, scratch: Path | None = None) -> SettingsClass:
    """Collective. A checkpoint is exported into `scratch`, or else beside its run, as a new run goes on needing it."""
    trust = getattr(settings, "trust_remote_code", False)
    is_resumed = has_checkpoint(settings)
    names: list[str] = []
    _mapped("", settings, names.append)

    def folder_for(name: str) -> str | None:
        path = Path(os.path.expanduser(name))
        if is_resumed and is_checkpoint(path) and not path.exists():  # its run has deleted it since
            earlier = path.resolve().parents[2].glob(f"{glob.escape(_export_name(path.resolve()))}-*")
            return max(map(str, earlier), key=os.path.getmtime, default=None)
        return str(saved_model(path, None, trust, scratch)[0]) if is_of_a_run(path) else None

    def find() -> dict[str, str]:
        return {name: folder for name in set(names) if (folder := folder_for(name))}

    folders = find() if scratch or runtime is None else runtime.on_main(find)  # each process has its own scratch
    return _mapped("", settings, lambda name: folders.get(name, name))


def _mapped(setting: str, value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of the value, with `change` applied to each name of a model in it."""
    if isinstance(value, HookEntry):  # its spec names code
        return value
    if isinstance(value, CriticSettings) and value.model in ("shared", "separate", "reward"):
        return value
    if isinstance(value, Settings):
        copy = value.model_copy()
        vars(copy).update({name: _mapped(name, inner, change) for name, inner in value})
        return copy
    if setting in ("reward", "judges") and isinstance(value, list):
        return [_mapped(setting, entry, change) for entry in value]
    if isinstance(value, Result):
        value = str(value.output)
    return change(value) if setting in NAMES and isinstance(value, str) else value


def is_of_a_run(path: Path) -> bool:
    """Whether this is a run folder or a checkpoint in one."""
    return os.path.isdir(path) and is_run_folder(run_folder_of(path)[0].path) and not (path / "config.json").is_file()


def saved_model(path: Path, which: str | None, trust: bool, scratch: Path | None) -> tuple[Path, Path]:
    """The model folder for a run or a checkpoint, and what it stands for: the run, or the checkpoint that was taken."""
    path = path.resolve()
    folder, is_one_checkpoint = run_folder_of(path)
    if (
        not (which or is_one_checkpoint)
        and folder.model.is_dir()
        and folder.model_age() != "older"
        and not _is_damaged(folder)
    ):
        return folder.model, path
    checkpoint = find_checkpoint(path, which)[1]
    # Another run may later have the same name and iteration.
    name = f"{_export_name(checkpoint)}-{disk.checksum(checkpoint / CHECKSUMS)[:8]}"
    output = (scratch or folder.path.parent) / name
    if not output.exists() or damage_of(output):
        try:
            write_checkpoint_model(checkpoint, output, None, False, {"trust_remote_code": trust})
        except TrainingError as error:
            raise UsageError(f"{error} Or give the folder that `rlhf export` makes of {checkpoint}.") from None
    if not scratch:
        log.info(f"The model of {checkpoint} is in {output}. Keep that folder for as long as this run.")
    return output, checkpoint


def _export_name(checkpoint: Path) -> str:
    return f"{checkpoint.parents[1].name}-{checkpoint.name}"


def _is_damaged(folder: RunFolder) -> bool:
    """Whether the last checkpoint has to stand in for the run's saved model. Raises if it cannot."""
    model = folder.model
    if damage := damage_of(model):
        if folder.model_age() == "newer":
            raise UsageError(f"{model} is damaged ({damage}), and has no checkpoint. Restore a copy of it.")
        log.warning(f"{model} is damaged ({damage}), so its checkpoint is used instead.")
    return bool(damage)
