"""What was named → the model, its baseline, and the settings and prompts that come with a run."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from glob import has_magic
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from rlhf.commands import trust
from rlhf.commands.export import export
from rlhf.config.base import as_list
from rlhf.config.tree import ENTRIES, dotted
from rlhf.data.held_out import HeldOut, hashes, hold_out, read_json_lines
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import HELD_OUT_PROMPTS, evaluated_rows, held_out_fingerprint, read_held_out
from rlhf.models.saved_adapter import SavedAdapter
from rlhf.redaction import is_masked
from rlhf.session import first_release, model_folder
from rlhf.session.result import Result
from rlhf.session.run_folder import RunFolder
from rlhf.session.stored_data import StoredData
from rlhf.session.stored_settings import stored_model
from rlhf.storage import checkpoint_format, own_runs
from rlhf.storage.run_files import HELD_OUT, MODEL_NOTE, command_of, model_iteration, records
from rlhf.storage.run_settings import checkpoint_states, is_run_folder
from rlhf.utils.specs import is_description

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedModel:
    name: str  # as it was given
    model: Any  # as the setting `model` takes it
    started_from: Any = None
    run: Mapping[str, Any] = field(default_factory=dict)  # its run's settings, by dotted name
    folder: Path | None = None  # its run's
    start_revision: str | None = None  # of `started_from`, on the hub
    is_trusted: bool = False  # whether the user has made its run, or allows what that asks for
    start_fingerprint: str | None = None  # that `started_from` had

    def noted(self, key: str, default: Any) -> Any:
        """What the run that saved this model wrote beside it."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return type(default)(json.loads(Path(self.model, MODEL_NOTE).read_bytes())[key])
        return default

    def held_out(self, options: ReadOptions) -> HeldOut:
        """The rows that the run has kept. Failing those, its data is read again, and must still be what it was."""
        assert self.folder is not None
        expected = next(checkpoint_states(self.folder), {}).get("fingerprints", {}).get(HELD_OUT_PROMPTS)
        with suppress(OSError, ValueError, KeyError, TypeError):
            kept = read_json_lines(self.folder / HELD_OUT)
            if kept and expected in (None, held_out_fingerprint(kept)):
                return kept
        sources = self.run["prompts"] if self.run["eval_prompts"] is None else self.run["eval_prompts"]
        asks = trust.refusal(self.name, [f"read {sources!r:.300} (prompts)"])
        if not self._may_read(sources, is_checked=expected is not None):
            raise asks
        try:
            found = self._read_held_out(options, expected)
        except UsageError as error:
            if self._may_read(sources, is_checked=False) or "Set encoding" in str(error):
                raise
            raise asks from None  # the message may quote the file
        if found is None:
            causes = StoredData(self.folder, (sources, None), self.run["prompt_column"], options).suspected()
            why = f"the earlier rlhf that trained it misread its data: {'; '.join(causes)}" if causes else None
            raise UsageError(
                f"Which prompts '{self.name}' held out cannot be told, since "
                f"{why or f'{sources!r:.300} has changed, or nothing shows that it has not'}. Give prompts."
            )
        return found

    def _read_held_out(self, options: ReadOptions, expected: str | None) -> HeldOut | None:
        column = self.run["prompt_column"]
        if self.run["eval_prompts"] is not None:
            candidates = [read_held_out(self.run["eval_prompts"], column, "eval_prompts", options)]
            return next((own for own in candidates if expected in (None, held_out_fingerprint(own))), None)
        rows = read_prompts(self.run["prompts"], column, options=options)
        seeded = first_release.hold_out(rows, self.run["seed"], options.has_environment)[1]
        if expected is None:  # without a checkpoint, its samples show which rows it had
            samples = filter(None, records(cast(Path, self.folder) / "samples.jsonl"))
            played = [sample.get("prompt") for sample in samples if sample.get("split") == "eval"]
            contents = list(seeded.contents())
            return {"": seeded} if played and all(prompt in contents for prompt in played) else None
        by_hash = evaluated_rows(*hold_out(rows, options.has_environment), options.has_environment)
        return next(({"": own} for own in (by_hash, seeded) if own.digest() == expected), None)

    def trained_on(self, options: ReadOptions) -> Prompts | None:
        """None unless it is a run whose prompts are still to be had."""
        with suppress(UsageError, KeyError):
            if self._may_read(self.run["prompts"], is_checked=True):
                options = replace(options, encoding=self.run.get("encoding", options.encoding))
                rows = read_prompts(self.run["prompts"], self.run["prompt_column"], options=options, is_quiet=True)
                held = set(hashes(self.held_out(options)[""])) if self.run["eval_prompts"] is None else set()
                is_lone = held == set(of_rows := hashes(rows))  # and so both held out and trained on
                return rows.select(row for row, value in enumerate(of_rows) if is_lone or value not in held)
        return None

    def _may_read(self, sources: Any, is_checked: bool) -> bool:
        """A run of the first release has no proof of whose it is, and no copy of its rows. So its local data is read
        where that `is_checked` against its fingerprint: whoever made the run had those rows already."""
        named = list(sources.values()) if isinstance(sources, Mapping) else as_list(sources)
        paths = [Path(str(name).partition("#")[0]) for name in named]
        folder = cast(Path, self.folder).resolve()
        # From within the folder, `~/notes.txt`, a hub name and a URL would also resolve to a place inside it.
        is_inside = all(path.is_absolute() and path.resolve().is_relative_to(folder) for path in paths)
        if self.is_trusted or is_inside:
            return True
        is_local = all(
            path.is_file() or path.is_dir() or (has_magic(str(path)) and path.is_absolute()) for path in paths
        )
        return is_checked and is_local and "encoding" not in self.run


def find(
    given: Any, which: str | None, trust_remote_code: bool, scratch: ExitStack, revision: str | None = None
) -> ResolvedModel:
    """A checkpoint is exported to a folder that lasts as long as `scratch`."""
    live: dict[str, Any] = {}
    if isinstance(given, Result):
        given, live = given.output, dotted(dict(given.config))
    path = Path(given).resolve() if isinstance(given, str | os.PathLike) else None
    is_checkpoint = path is not None and path in checkpoint_format.saved(path.parent)
    folder = RunFolder(path.parent.parent if is_checkpoint else path, {}, {}) if path else None
    if path is None or folder is None or not is_run_folder(folder.path) or (path / "config.json").is_file():
        if which:
            raise UsageError(
                f"checkpoint picks one of a run folder, and '{stored_model(given)}' is none. Leave it out."
            )
        adapter = SavedAdapter.find(given, revision) if isinstance(given, str) else None
        if adapter is None:
            return ResolvedModel(stored_model(given), given)
        return ResolvedModel(stored_model(given), given, adapter.base, start_revision=adapter.base_revision)

    settings, model = folder.stored_settings(), folder.model
    run = dotted(settings)
    is_trusted = bool(live) or trust_remote_code or own_runs.is_own(folder.path, settings)
    if command_of(run) == "train-reward":
        raise UsageError(f"'{given}' trained a reward model, which writes no text. Give '{model}' as a reward.")
    for name in ENTRIES.keys() & live.keys():  # a file cannot hold the objects of a script
        pairs = zip(run.get(name, []), live[name], strict=True)
        run[name] = [own if is_description(stored["spec"]) or is_masked(stored) else stored for stored, own in pairs]
    if live.get("environment") and (is_description(run["environment"]["spec"]) or is_masked(run["environment"])):
        run["environment"] = live["environment"]
    if not which and not is_checkpoint and model.is_dir() and (damage := model_folder.damage(model)):
        reached = [checkpoint_format.Position.of(own).iteration for own in checkpoint_format.saved(folder.checkpoints)]
        if not reached or model_iteration(model) not in (None, reached[-1]):
            raise UsageError(f"{model} is damaged ({damage}), and has no checkpoint. Restore a copy of it.")
        log.warning(f"{model} is damaged ({damage}), so its checkpoint is used instead.")
        which = "last"
    if which or is_checkpoint or not model.is_dir():
        model = Path(scratch.enter_context(TemporaryDirectory()), "model")
        exported = export(path, model, which, False, {"trust_remote_code": trust_remote_code})
        path = exported.resolve()
    start, start_revision = run.get("model"), run.get("revision")
    if command_of(run) == "sft":  # it has no reward or held-out prompts, and its other settings mean other things
        kept = ("encoding", "prompt_format", "chat_template_kwargs", "system_prompt", "load_in_4bit")
        run = {name: run[name] for name in kept if name in run}
    fingerprint = next(checkpoint_states(folder.path), {}).get("fingerprints", {}).get("weights")
    if is_description(start):
        fingerprint = None  # the model in memory may have had an adapter on top of that base
        adapter = SavedAdapter.find(str(model))
        start, start_revision = (adapter.base, adapter.base_revision) if adapter else (None, None)
    return ResolvedModel(str(path), str(model), start, run, folder.path, start_revision, is_trusted, fingerprint)
