"""Resolves a name, folder, checkpoint or `Result` to a model, with the baseline, settings and prompts of its run."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from glob import has_magic
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlhf.config import trust
from rlhf.config.base import as_list
from rlhf.config.tree import ENTRIES, dotted
from rlhf.data.held_out import HeldOut, hold_out, read_json_lines, unique_prompts
from rlhf.data.prompts import ReadOptions, read_prompts
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import HELD_OUT_PROMPTS, evaluated_rows, held_out_fingerprint, read_held_out
from rlhf.models.saved_adapter import SavedAdapter
from rlhf.redaction import is_masked
from rlhf.session import first_release
from rlhf.session.export import run_folder_of
from rlhf.session.result import Result
from rlhf.session.run_folder import RunFolder
from rlhf.session.saved_models import is_of_a_run, saved_model
from rlhf.session.stored_data import StoredData
from rlhf.session.stored_settings import stored_model
from rlhf.storage import own_runs
from rlhf.storage.run_files import HELD_OUT, MODEL_NOTE, command_of, records
from rlhf.storage.run_settings import checkpoint_states
from rlhf.utils.specs import is_description

log = logging.getLogger(__name__)

# A supervised run has no reward, and its other settings mean other things.
FROM_SFT = (
    "branch_from",
    "reference_model",
    "encoding",
    "prompt_format",
    "chat_template_kwargs",
    "system_prompt",
    "load_in_4bit",
)


@dataclass(frozen=True)
class ResolvedModel:
    name: str  # for messages and results
    model: Any  # a value for the setting `model`
    started_from: Any = None  # the run's starting model, or the adapter's base
    start_revision: str | None = None  # the hub revision of `started_from`
    start_fingerprint: str | None = None  # of the weights that `started_from` had when the run began
    # The rest is set only for a run's model.
    run_settings: Mapping[str, Any] = field(default_factory=dict)  # by dotted name
    run_folder: Path = field(default_factory=Path)
    is_trusted: bool = False  # whether the user made the run, or allows what it asks for

    def saved_note(self, key: str, default: Any) -> Any:
        """A value from the note that the run wrote beside this model."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return type(default)(json.loads(Path(self.model, MODEL_NOTE).read_bytes())[key])
        return default

    def default_baseline(self) -> Any:
        """The model whose figures are the run's "before"."""
        checkpoint = self.run_settings.get("branch_from")
        if checkpoint and not Path(checkpoint).is_dir():
            raise UsageError(
                f"'{self.name}' branched from {checkpoint}, which is gone. Give as baseline the model to compare with, "
                "or null for none."
            )
        return checkpoint or self.started_from

    @property
    def has_held_out(self) -> bool:
        return "prompts" in self.run_settings or bool(self.run_settings and (self.run_folder / HELD_OUT).is_file())

    def held_out(self, options: ReadOptions) -> HeldOut:
        """The run's copy of its held-out rows. Without one, its data is read again, and must be unchanged."""
        run = self.run_settings
        if "prompts" not in run:  # a supervised run may have several answers to a prompt
            try:
                sets = read_json_lines(self.run_folder / HELD_OUT)
                return {name: unique_prompts(sets[name]) for name in sets or [""]}
            except (OSError, ValueError, KeyError, TypeError):
                raise UsageError(f"{self.run_folder / HELD_OUT} is damaged. Give prompts.") from None
        expected = _stored_fingerprint(self.run_folder, HELD_OUT_PROMPTS)
        with suppress(OSError, ValueError, KeyError, TypeError):
            sets = read_json_lines(self.run_folder / HELD_OUT)
            if sets and expected in (None, held_out_fingerprint(sets)):
                return sets
        sources = run["prompts"] if run["eval_prompts"] is None else run["eval_prompts"]
        refusal = trust.refusal(self.name, [f"read {sources!r:.300} (prompts)"])
        if not self.may_read(sources, has_fingerprint=expected is not None):
            raise refusal
        try:
            if reread := self._reread_held_out(options, expected):
                return reread
        except UsageError as error:
            if self.may_read(sources, has_fingerprint=False) or "Set encoding" in str(error):
                raise
            raise refusal from None  # the error may quote a file that only the untrusted run has named
        if causes := StoredData(self.run_folder, (sources, None), run["prompt_column"], options).suspected():
            reason = f"the earlier rlhf that trained it misread its data: {'; '.join(causes)}"
        else:
            reason = f"{sources!r:.300} has changed, or nothing shows that it has not"
        raise UsageError(f"Which prompts '{self.name}' held out cannot be told, since {reason}. Give prompts.")

    def _reread_held_out(self, options: ReadOptions, expected: str | None) -> HeldOut | None:
        """None if the rows cannot be shown to be those of the run, whose fingerprint is `expected`."""
        run = self.run_settings
        if run["eval_prompts"] is not None:
            sets = read_held_out(run["eval_prompts"], run["prompt_column"], "eval_prompts", options)
            return sets if expected in (None, held_out_fingerprint(sets)) else None
        rows = read_prompts(run["prompts"], run["prompt_column"], options=options)
        by_columns = options.has_environment
        by_seed = first_release.hold_out(rows, run["seed"], by_columns)[1]
        if expected is None:  # without a checkpoint, only the logged samples show which rows the run had
            samples = filter(None, records(self.run_folder / "samples.jsonl"))
            evaluated = [sample.get("prompt") for sample in samples if sample.get("split") == "eval"]
            contents = list(by_seed.contents())
            return {"": by_seed} if evaluated and all(prompt in contents for prompt in evaluated) else None
        by_hash = evaluated_rows(*hold_out(rows, by_columns), by_columns)
        return next(({"": split} for split in (by_hash, by_seed) if split.digest() == expected), None)

    def may_read(self, sources: Any, has_fingerprint: bool) -> bool:
        """Whether the data that the run names may be read without the user's consent.

        A run of the first release (it has no `encoding`) has no proof of ownership and no copy of its rows. Its local
        data is read if a fingerprint will check it, since whoever made the run had those rows already.
        """
        names = sources.values() if isinstance(sources, Mapping) else as_list(sources)
        paths = [Path(str(name).partition("#")[0]) for name in names]
        # From within the folder, `~/notes.txt`, a hub name and a URL would also resolve to a path inside it.
        is_inside = all(path.is_absolute() and path.resolve().is_relative_to(self.run_folder) for path in paths)
        if self.is_trusted or is_inside:
            return True
        is_local = all(
            path.is_file() or path.is_dir() or (has_magic(str(path)) and path.is_absolute()) for path in paths
        )
        return has_fingerprint and is_local and "encoding" not in self.run_settings


def resolve_model(
    model: Any,
    checkpoint: str | None,
    trust_remote_code: bool,
    stack: ExitStack,
    revision: str | None = None,
    is_reward: bool = False,
) -> ResolvedModel:
    """A checkpoint is exported to a temporary folder, which lasts until `stack` closes."""
    in_memory: dict[str, Any] = {}
    if isinstance(model, Result):
        in_memory = dotted(dict(model.config))
        model = model.output
    if isinstance(model, str | os.PathLike):
        path = Path(model).resolve()
        if is_of_a_run(path):
            folder = run_folder_of(path)[0]
            settings = folder.stored_settings()
            if command_of(settings) == "train-reward" and not is_reward:
                raise UsageError(f"'{model}' trained a reward model, which writes no text. Give it as a reward.")
            is_trusted = bool(in_memory) or trust_remote_code or own_runs.is_own(folder.path, settings)
            run = _with_objects(dotted(settings), in_memory)
            saved, path = saved_model(
                path, checkpoint, trust_remote_code, Path(stack.enter_context(TemporaryDirectory()))
            )
            start = _starting_model(run, str(saved), folder)
            if command_of(run) != "train" and not is_reward:
                run = {name: run[name] for name in FROM_SFT if name in run}
            return ResolvedModel(str(path), str(saved), *start, run, folder.path, is_trusted)
    name = stored_model(model)
    if checkpoint:
        raise UsageError(f"checkpoint picks one of a run folder, and '{name}' is none. Leave it out.")
    return ResolvedModel(name, model, *_adapter_base(model, revision))


def _with_objects(run: dict[str, Any], in_memory: Mapping[str, Any]) -> dict[str, Any]:
    """A settings file cannot hold a script's objects or its secrets, so those are taken from the `Result`."""

    def restored(stored: Any, original: Any) -> Any:
        return original if is_description(stored["spec"]) or is_masked(stored) else stored

    for name in ENTRIES.keys() & in_memory.keys():
        run[name] = [restored(*pair) for pair in zip(run.get(name, []), in_memory[name], strict=True)]
    for name in in_memory.keys() & {"teacher", "reference_model"}:
        if is_description(run[name]) or is_masked(run[name]):
            run[name] = in_memory[name]
    if environment := in_memory.get("environment"):
        run["environment"] = restored(run["environment"], environment)
    return run


def _starting_model(run: Mapping[str, Any], saved: str, folder: RunFolder) -> tuple[Any, str | None, str | None]:
    """Its name, hub revision and fingerprint."""
    if run.get("branch_from"):
        return None, None, None
    if is_description(run.get("model")):
        # The model was in memory, perhaps with an adapter on top of this base, so its fingerprint says nothing.
        return *_adapter_base(saved), None
    return run.get("model"), run.get("revision"), _stored_fingerprint(folder.path, "weights")


def _adapter_base(model: Any, revision: str | None = None) -> tuple[str | None, str | None]:
    """The name and hub revision of the base model, if `model` names an adapter."""
    adapter = SavedAdapter.find(model, revision) if isinstance(model, str) else None
    return (adapter.base, adapter.base_revision) if adapter else (None, None)


def _stored_fingerprint(run_folder: Path, name: str) -> str | None:
    return next(checkpoint_states(run_folder), {}).get("fingerprints", {}).get(name)
