"""Gives a set of prompts the settings of the model's run, less those that suit only the run's own prompts."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rlhf.commands.model_lookup import ResolvedModel
from rlhf.commands.suite import SetRequest, overridden_by
from rlhf.config import trust
from rlhf.config.commands import CUTS, MEASURING, SAMPLING
from rlhf.config.tree import Config
from rlhf.data.held_out import HeldOut
from rlhf.data.mixture import check_set_names
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts
from rlhf.data.rows import NoPromptColumn
from rlhf.data.shapes import fields_of
from rlhf.env.connectors import PromptTemplate
from rlhf.errors import UsageError
from rlhf.evaluation.metrics import check_columns
from rlhf.evaluation.setup import Hooks, read_options
from rlhf.hooks import state
from rlhf.utils.columns import find_column

log = logging.getLogger(__name__)

DURATION = ("evaluation.duration", "evaluation.unit")
# A set of a suite that has its own prompts, or its own reward, does not inherit these.
OF_THE_RUNS_PROMPTS = (*DURATION, "evaluation.evaluators", "evaluation.built_in")
OF_THE_RUNS_REWARD = ("evaluation.pass_score", "evaluation.built_in", "teacher")


class PreparedSet(NamedTuple):
    config: Config
    hooks: Hooks
    held_out: HeldOut


def prepare(request: SetRequest, model: ResolvedModel, is_evaluation: bool) -> PreparedSet:
    config = _config(request, model, is_evaluation)
    hooks = Hooks.of(config)
    state.restore(hooks.connectors, model.saved_note("connectors", "{}"))
    options = read_options(config, hooks)
    if request.prompts is None:
        if not model.has_held_out:
            raise UsageError(
                f"{_why_not_a_run(model)}, so it has no held-out prompts. Check the path, or give prompts."
            )
        return PreparedSet(config, hooks, model.held_out(options))
    held_out = _read(request, config.prompt_column, options)
    if "connectors" not in request.settings:
        hooks = replace(hooks, connectors=[each for each in hooks.connectors if _can_be_filled_in(each, held_out)])
    if "evaluation.by" not in request.settings:
        config.evaluation.by = [column for column in config.evaluation.by if _can_group(column, config, held_out)]
    return PreparedSet(config, hooks, held_out)


def _config(request: SetRequest, model: ResolvedModel, is_evaluation: bool) -> Config:
    run = model.run_settings
    names = (*SAMPLING, *MEASURING) if is_evaluation else SAMPLING
    ignored = _not_inherited(request, run)
    inherited = {
        name: run[CUTS.get(name, name)] for name in names if CUTS.get(name, name) in run and name not in ignored
    }
    for name in ("temperature", "max_new_tokens"):
        if value := run.get(f"evaluation.{name}"):
            inherited[name] = value
    if not model.is_trusted and (requests := list(trust.requests_in(inherited))):
        raise trust.refusal(model.name, requests)

    settings = {CUTS.get(name, name): value for name, value in (inherited | request.settings).items()}
    if not is_evaluation:
        settings["reward"] = len  # a Config must have a reward, and `generate` never calls it
    elif settings.get("teacher") is not None:
        settings["algorithm"] = "distill"  # a Config takes a teacher only with that
    elif not (settings.get("reward") or settings.get("environment")):
        raise UsageError(f"{_why_not_a_run(model)}, so nothing says how to score it. Check the path, or give reward.")
    if settings.get("evaluation.duration") == "auto":
        raise UsageError("evaluation.duration is auto, but no training runs beside this. Give a count.")
    return Config(**settings, model=model.model, prompts=[])


def _not_inherited(request: SetRequest, run: Mapping[str, Any]) -> set[str]:
    ignored = overridden_by(request.settings)
    has_prompts = request.prompts is not None
    has_reward = "reward" in request.settings
    if has_prompts:  # the encoding of the run's files would misread a UTF-8 one
        ignored.add("encoding")
    counts_tokens = run.get("evaluation.unit") == "tokens"
    if run.get("evaluation.duration") == "auto" or (counts_tokens and "max_new_tokens" in request.settings):
        ignored.update(DURATION)
    if request.name:
        ignored.update(OF_THE_RUNS_PROMPTS if has_prompts else ())
        ignored.update(OF_THE_RUNS_REWARD if has_reward else ())
        ignored.update(["environment"] if has_prompts and "reward" in request.own else ())
    return ignored


def _read(request: SetRequest, column: str | None, options: ReadOptions) -> HeldOut:
    def rows(source: Any, setting: str) -> Prompts:
        try:
            return read_prompts(source, column, setting, held_out=True, options=options)
        except NoPromptColumn:
            if column is None or "prompt_column" in request.settings:
                raise
        return read_prompts(source, None, setting, held_out=True, options=options)  # the column was the run's

    if not isinstance(request.prompts, Mapping):
        return {"": rows(request.prompts, "prompts")}
    check_set_names(request.prompts, "prompts")
    return {name: rows(source, f"prompts.{name}") for name, source in request.prompts.items()}


def _can_be_filled_in(connector: object, held_out: HeldOut) -> bool:
    fields = set(fields_of(connector.template)) - {"prompt"} if isinstance(connector, PromptTemplate) else ()
    for name in fields:
        if not all(find_column(name, prompts[0].columns) for prompts in held_out.values()):
            log.warning(f"The run's PromptTemplate is left out for prompts that have no column '{name}'.")
            return False
    return True


def _can_group(column: str, config: Config, held_out: HeldOut) -> bool:
    try:
        check_columns(held_out, config.evaluation.model_copy(update={"by": [column]}))
    except UsageError:
        log.info(f"These prompts cannot be grouped by '{column}', as the run's were.")
        return False
    return True


def _why_not_a_run(model: ResolvedModel) -> str:
    if isinstance(model.model, str | os.PathLike) and not os.path.exists(model.model):
        return f"There is no folder '{model.name}'"
    return f"'{model.name}' is no run folder of `rlhf train`"
