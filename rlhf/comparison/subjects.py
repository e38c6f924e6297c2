"""What was named → the model, its baseline, and the settings and prompts that come with a run."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlhf.config import ENTRIES, dotted
from rlhf.data.prompts import Prompts, ReadOptions, hold_out, read_prompts
from rlhf.errors import UsageError
from rlhf.export import export
from rlhf.policy.saved_adapter import SavedAdapter
from rlhf.run_files import MODEL_NOTE, command_of
from rlhf.specs import is_description
from rlhf.training import checkpoints
from rlhf.training.inputs import HELD_OUT_PROMPTS, HeldOut, played, read_held_out
from rlhf.training.result import Result
from rlhf.training.run_folder import RunFolder
from rlhf.training.stored_data import StoredData
from rlhf.training.stored_settings import stored_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    name: str  # as it was given
    model: Any  # as the setting `model` takes it
    started_from: Any = None
    run: Mapping[str, Any] = field(default_factory=dict)  # its run's settings, by dotted name
    folder: Path | None = None  # its run's
    start_revision: str | None = None  # of `started_from`, on the hub

    def noted(self, key: str, default: Any) -> Any:
        """What the run that saved this model wrote beside it."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return type(default)(json.loads(Path(self.model, MODEL_NOTE).read_bytes())[key])
        return default

    def trained_on(self, options: ReadOptions) -> Prompts | None:
        """None unless it is a run whose prompts are still to be had."""
        with suppress(UsageError, KeyError):
            options = replace(options, encoding=self.run.get("encoding", options.encoding))
            rows = read_prompts(self.run["prompts"], self.run["prompt_column"], options=options)
            return self._split(rows)[0] if self.run["eval_prompts"] is None else rows
        return None

    def held_out(self, options: ReadOptions) -> HeldOut:
        column = self.run["prompt_column"]
        if self.run["eval_prompts"] is not None:
            return read_held_out(self.run["eval_prompts"], column, "eval_prompts", options)
        training, held_out = self._split(read_prompts(self.run["prompts"], column, options=options))
        stored = StoredData(self.folder, (self.run["prompts"], None), column, options)
        if not stored.started_from(HELD_OUT_PROMPTS, held_out) and (causes := stored.suspected()):
            raise UsageError(
                f"Which prompts '{self.name}' held out cannot be told, since the earlier rlhf that trained it misread "
                f"its data: {'; '.join(causes)}. Give prompts."
            )
        return {"": played(training, held_out, options)}

    def _split(self, rows: Prompts) -> tuple[Prompts, Prompts]:
        return hold_out(rows, self.run["seed"], self.run.get("environment") is not None)


def find(
    given: Any, which: str | None, trust_remote_code: Any, scratch: ExitStack, revision: str | None = None
) -> Subject:
    """A checkpoint is exported to a folder that lasts as long as `scratch`."""
    live: dict[str, Any] = {}
    if isinstance(given, Result):
        given, live = given.output, dotted(dict(given.config))
    path = Path(given).resolve() if isinstance(given, str | os.PathLike) else None
    is_checkpoint = path is not None and path in checkpoints.saved(path.parent)
    folder = RunFolder(path.parent.parent if is_checkpoint else path, {}, {}) if path else None
    if path is None or folder is None or not folder.config.is_file() or (path / "config.json").is_file():
        if which:
            raise UsageError(
                f"checkpoint picks one of a run folder, and '{stored_model(given)}' is none. Leave it out."
            )
        adapter = SavedAdapter.find(given, revision) if isinstance(given, str) else None
        if adapter is None:
            return Subject(stored_model(given), given)
        return Subject(stored_model(given), given, adapter.base, start_revision=adapter.base_revision)

    run, model = dotted(folder.stored_settings()), folder.model
    if command_of(run) == "train-reward":
        raise UsageError(f"'{given}' trained a reward model, which writes no text. Give '{model}' as a reward.")
    for name in ENTRIES.keys() & live.keys():  # a file cannot hold the objects of a script
        pairs = zip(run.get(name, []), live[name], strict=True)
        run[name] = [own if is_description(stored["spec"]) else stored for stored, own in pairs]
    if live.get("environment") and is_description(run["environment"]["spec"]):
        run["environment"] = live["environment"]
    if which or is_checkpoint or not model.is_dir():
        model = Path(scratch.enter_context(TemporaryDirectory()), "model")
        exported = export(path, model, which, False, {"trust_remote_code": trust_remote_code})
        path = exported.resolve()
    start, start_revision = run.get("model"), run.get("revision")
    if command_of(run) == "sft":  # it has no reward or held-out prompts, and its other settings mean other things
        kept = ("encoding", "prompt_format", "chat_template_kwargs", "system_prompt", "load_in_4bit")
        run = {name: run[name] for name in kept if name in run}
    if is_description(start):
        adapter = SavedAdapter.find(str(model))
        start, start_revision = (adapter.base, adapter.base_revision) if adapter else (None, None)
    return Subject(str(path), str(model), start, run, folder.path, start_revision)
