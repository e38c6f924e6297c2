"""Finds which prompts any stage of a model has trained on, so that an evaluation can say if it flatters the model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from rlhf.commands.model_lookup import ResolvedModel
from rlhf.config.commands import ROW_READING
from rlhf.config.supervised import TRAINERS, SupervisedConfig
from rlhf.config.tree import dotted
from rlhf.data.held_out import hashes
from rlhf.data.prompts import ReadOptions, read_prompts
from rlhf.errors import UsageError
from rlhf.storage import own_runs, prompt_hashes
from rlhf.storage.run_files import command_of
from rlhf.storage.run_settings import parent_run, read_settings
from rlhf.supervised.setup import read_data


def trained_hashes(model: ResolvedModel, options: ReadOptions, may_read_data: bool) -> set[int]:
    """A run of the first release has stored none. With `may_read_data`, its data is read again if it still can be."""
    found = prompt_hashes.of_model(model.model)
    for stage in _stages(model):
        stored = prompt_hashes.of_run(stage.run_folder)
        if stored is None and may_read_data:
            with suppress(UsageError, KeyError):
                stored = _reread(stage, options)
        found |= stored or set()
    return found


def _stages(model: ResolvedModel) -> Iterator[ResolvedModel]:
    """The model's own run, and those before it that are still there. Each has only what describes a run."""
    run = model.run_folder if model.run_settings else parent_run({"model": model.model})
    seen: set[Path] = set()
    with suppress(UsageError):
        while run and run not in seen:
            seen.add(run)
            settings = read_settings(run)
            is_trusted = (run == model.run_folder and model.is_trusted) or own_runs.is_own(run, settings)
            yield ResolvedModel(str(run), None, run_settings=dotted(settings), run_folder=run, is_trusted=is_trusted)
            run = parent_run(settings)


def _reread(stage: ResolvedModel, options: ReadOptions) -> set[int]:
    run = stage.run_settings
    tree = TRAINERS[command_of(run)]
    name = getattr(tree, "data_setting", "prompts")
    eval_name = f"eval_{name}"
    if not all(stage.may_read(run[each], has_fingerprint=True) for each in (name, eval_name) if run[each] is not None):
        return set()
    if name != "prompts":
        reading = {each: run[each] for each in (name, eval_name, *ROW_READING, "seed") if each in run}
        config = cast(SupervisedConfig, tree(model="", output=stage.run_folder, **reading))
        return set(hashes(read_data(config, is_quiet=True).training))
    options = replace(options, encoding=run.get("encoding", options.encoding))
    trained = set(hashes(read_prompts(run["prompts"], run["prompt_column"], options=options, is_quiet=True)))
    held_out = set(hashes(stage.held_out(options)[""])) if run["eval_prompts"] is None else set()
    return trained - held_out or trained  # a single prompt is both held out and trained on
