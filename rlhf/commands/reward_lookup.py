"""Resolves a name, folder, checkpoint or `Result` to a reward model, with the rows of the run that trained it."""

import json
import os
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rlhf.commands.model_lookup import ResolvedModel, resolve_model
from rlhf.config import trust
from rlhf.config.commands import ROW_READING
from rlhf.config.supervised import RewardConfig
from rlhf.data.held_out import read_json_lines
from rlhf.data.prompts import Prompts
from rlhf.errors import UsageError
from rlhf.reports.run import read
from rlhf.rewards.model_input import TRAINED_WITH
from rlhf.rewards.specs import is_url, names_a_function, stored_spec
from rlhf.session.export import run_folder_of
from rlhf.session.result import Result
from rlhf.storage.run_files import HELD_OUT, command_of
from rlhf.storage.run_settings import checkpoint_states, is_run_folder, read_settings
from rlhf.supervised.setup import HELD_OUT_ROWS, ROWS, read_data

SOURCES = ("preferences", "eval_preferences")


class ResolvedReward(ResolvedModel):
    """Its `model` is a value for the setting `reward`."""

    def held_out_rows(self) -> Prompts:
        """The run's copy. Without one, its data is read again."""
        if not self.run_settings:
            raise UsageError(f"'{self.name}' is in no run folder, so it has no held-out rows. Give preferences.")
        with suppress(OSError, ValueError, KeyError, TypeError):
            rows = read_json_lines(self.run_folder / HELD_OUT)[""]
            if self._is_unchanged(HELD_OUT_ROWS, rows):
                return rows
        return self._checked(HELD_OUT_ROWS, self._split[1])

    def training_rows(self) -> Prompts:
        return self._checked(ROWS, self._split[0])

    def logged_offset(self) -> float | None:
        """The last centring that the run has logged up to this model."""
        if not self.run_settings:
            return None
        offsets = read(self.run_folder).until(self.saved_note("iteration", 0)).series("offset")
        return offsets[max(offsets)] if offsets else None

    @cached_property
    def _split(self) -> tuple[Prompts, Prompts]:
        """The training rows and the held-out rows, as the run would read them now."""
        run = self.run_settings
        sources = [run[name] for name in SOURCES if run.get(name) is not None]
        refusal = trust.refusal(self.name, [f"read {source!r:.300}" for source in sources])
        if not all(self.may_read(source, has_fingerprint=bool(self._fingerprints)) for source in sources):
            raise refusal
        settings = {name: run[name] for name in (*SOURCES, *ROW_READING, "seed") if name in run}
        try:
            return read_data(RewardConfig(model=self.model, output=str(self.run_folder), **settings), is_quiet=True)[
                1:3
            ]
        except UsageError:
            if all(self.may_read(source, has_fingerprint=False) for source in sources):
                raise
            raise refusal from None  # the error may quote a file that only the untrusted run has named

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return next(checkpoint_states(self.run_folder), {}).get("fingerprints", {})

    def _is_unchanged(self, name: str, rows: Prompts) -> bool:
        return self._fingerprints.get(name) in (None, rows.digest())

    def _checked(self, name: str, rows: Prompts) -> Prompts:
        if not self._is_unchanged(name, rows):
            raise UsageError(f"The data of '{self.name}' has changed since the run. Restore it.")
        return rows


def is_own_reward_model(model: Any) -> bool:
    """Whether `rlhf train-reward` made this run, checkpoint or model folder."""
    if (run := _run_of(model)) is not None:
        return command_of(read_settings(run)) == "train-reward"
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return TRAINED_WITH in json.loads(Path(model, "config.json").expanduser().read_bytes())
    return False


def resolve_reward(model: Any, checkpoint: str | None, trust_remote_code: bool, stack: ExitStack) -> ResolvedReward:
    """A checkpoint is exported to a temporary folder, which lasts until `stack` closes."""
    if (run := _run_of(model)) is not None:
        if (command := command_of(read_settings(run))) != "train-reward":
            raise UsageError(
                f"'{run}' is a run of `rlhf {command}`, whose model writes text. Only a reward model is evaluated on "
                "preferences. Give prompts and a reward."
            )
        is_saved_model = not isinstance(model, Result) and Path(model).resolve() == run / "model"
        resolved = resolve_model(run if is_saved_model else model, checkpoint, trust_remote_code, stack, is_reward=True)
        return ResolvedReward(**vars(resolved))
    if not isinstance(model, str) or is_url(model) or names_a_function(model):
        raise UsageError("Only a reward model is evaluated on preferences. Give its name or folder.")
    if checkpoint:
        raise UsageError(f"checkpoint picks one of a run folder, and '{model}' is none. Leave it out.")
    return ResolvedReward(stored_spec(model), model)


def _run_of(model: Any) -> Path | None:
    """The run folder that this is, or is the result, a checkpoint or the `model/` of."""
    if isinstance(model, Result):
        model = model.output
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model).expanduser().resolve()
    if (path / "config.json").is_file() or (path / "adapter_config.json").is_file():
        return path.parent if path.name == "model" and is_run_folder(path.parent) else None
    folder = run_folder_of(path)[0].path
    return folder if is_run_folder(folder) else None
