"""`rlhf export` saves a checkpoint's model in a new folder, and may upload it."""

from pathlib import Path
from typing import Any

from rlhf.config.commands import ExportSettings
from rlhf.config.tree import validated
from rlhf.errors import UsageError
from rlhf.metrics.console import show_notices
from rlhf.session import hub
from rlhf.session.export import find_checkpoint, refuse_to_overwrite, write_checkpoint_model
from rlhf.storage.positions import Position, is_checkpoint
from rlhf.storage.run_files import folder_of


def export(run: Any, output: str | Path, **settings: Any) -> Path:
    """`run` is a run folder, one of its checkpoints or a `Result`. The settings are the flags of `rlhf export`."""
    return export_checkpoint(run, output, **settings)[0]


def export_checkpoint(run: Any, output: str | Path, **settings: Any) -> tuple[Path, Path]:
    """Returns the model's folder, and the checkpoint that it was made from."""
    options = validated(ExportSettings, settings | {"output": output}, "rlhf export")
    show_notices(True, True)
    folder = Path(options.output).resolve()
    refuse_to_overwrite(Path(options.output))
    run_folder, checkpoint = find_checkpoint(folder_of(run), options.checkpoint)
    is_default = not options.checkpoint and not is_checkpoint(folder_of(run).resolve())
    if is_default and run_folder.model_age() == "newer":
        raise UsageError(f"{run_folder.model} is newer than the run's last checkpoint. Copy it, or give checkpoint.")
    repository = hub.open_repository(options, folder)
    overrides = options.model_dump(include={"model", "tokenizer", "trust_remote_code"}, exclude_none=True)
    write_checkpoint_model(checkpoint, folder, None, options.merge, overrides)
    if repository:
        hub.upload(folder, repository, Position.of(checkpoint).iteration)
    return folder, checkpoint.resolve()
