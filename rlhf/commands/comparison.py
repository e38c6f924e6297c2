"""A command's settings → the model and its baseline, loaded and ready to play."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from rlhf.commands import trust
from rlhf.commands.model_lookup import ResolvedModel, find
from rlhf.config.commands import MEASURING, SAMPLING, ComparisonSettings, comparison_fields
from rlhf.config.env import TurnSettings
from rlhf.config.tree import Config, dotted, explain, unknown_setting
from rlhf.data.held_out import HeldOut
from rlhf.data.prompts import ReadOptions
from rlhf.env.encoding import PromptEncoder
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import read_held_out, warn_of_overlap
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.evaluation.setup import EvaluationSetup, Hooks, read_options
from rlhf.hooks import state
from rlhf.inference.local_engine import LocalEngine
from rlhf.metrics.console import show_notices
from rlhf.models.policy import Policy
from rlhf.models.reference import ModelReference
from rlhf.runtime.processes import Runtime

log = logging.getLogger(__name__)

COUNTS = ("evaluation.duration", "evaluation.unit", "evaluation.samples")  # each of them says how many episodes


class ComparedModel(NamedTuple):
    subject: ResolvedModel
    setup: EvaluationSetup
    runner: EvaluationRunner


@contextmanager
def compared(command: str, given: Mapping[str, Any]) -> Iterator[tuple[ComparisonSettings, dict[str, ComparedModel]]]:
    """The sides are `before`, if there is a baseline, and `after`."""
    own, settings = _sorted_out(command, given)
    if own.output:
        _refuse_to_overwrite(Path(own.output))
    with ExitStack() as stack:
        is_allowed = _allows(settings.get("trust_remote_code", False))
        subject = find(own.model, own.checkpoint, is_allowed, stack, settings.get("revision"))
        is_auto = isinstance(own.baseline, str) and own.baseline == "auto"
        baseline = subject.started_from if is_auto else own.baseline
        subjects = {"after": subject} if baseline is None else {"before": find(baseline, None, is_allowed, stack)}
        subjects["after"] = subject
        config = _config(command, subject, settings, has_other_prompts=own.prompts is not None)
        runtime = Runtime(config)
        show_notices(runtime.is_main, config.progress)
        if subject.run and is_auto and baseline is None:
            log.warning("The run started from a model in memory, so nothing is compared. Give that one as baseline.")
        stack.enter_context(runtime.failing_together())

        hooks = Hooks.of(config)
        held_out = _prompts(command, own, subject, config, read_options(config, hooks))
        state.restore(hooks.connectors, subject.noted("connectors", "{}"))
        stages = {"after": EvaluationSetup(config, hooks, held_out, trains=False)}
        if "chat_template_kwargs" in settings:
            PromptEncoder(stages["after"].source.tokenizer, config).refuse_idle_options()
        if of_turns := [name for name in TurnSettings.model_fields if settings.get(name) and not config.has_turns]:
            raise UsageError(f"{of_turns[0]} would have no effect without an environment or tools. Remove it.")
        if baseline is not None:
            model = subjects["before"].model
            # A run's starting model may have no tokenizer of its own, or another than the run was given.
            tokenizer = stages["after"].source.tokenizer if is_auto or not isinstance(model, str) else None
            revision = subject.start_revision if is_auto else None
            theirs = config.model_copy(update={"model": model, "tokenizer": tokenizer, "revision": revision})
            stages["before"] = EvaluationSetup(theirs, hooks, held_out, trains=False)
        with runtime.loading():
            scorers = stages["after"].scorers([], runtime, True) if command == "evaluate" else (None, None)
            actors = {side: _actor(stages[side], runtime, stack) for side in subjects}
        if baseline is not None and is_auto and "load_in_4bit" not in settings:
            _refuse_another_start(subject, actors["before"])
        references = {}
        if baseline is not None and command == "evaluate":
            if _share_their_tokens(stages["before"], stages["after"]):
                references["after"] = ModelReference(actors["before"].network)
            else:
                log.warning("The baseline has other tokens or a shorter context, so there is no KL between the two.")
        sides = {}
        for side, policy in actors.items():
            engine = LocalEngine(policy, stages[side].config)
            runner = stages[side].runner(policy, engine, references.get(side), *scorers)
            sides[side] = ComparedModel(subjects[side], stages[side], runner)
        yield own, sides


def _refuse_another_start(subject: ResolvedModel, baseline: Policy) -> None:
    if subject.start_fingerprint not in (None, baseline.fingerprint):
        raise UsageError(
            f"'{subject.started_from}' is no longer the model that '{subject.name}' started from, so a gain over it "
            "is not the run's. Give as baseline the model to compare with, or null for none."
        )


def _allows(trust_remote_code: Any) -> bool:
    """As a flag it is text, and 'false' must not pass for true."""
    try:
        return TypeAdapter(bool).validate_python(trust_remote_code)
    except ValidationError:
        raise UsageError(
            f"The setting 'trust_remote_code' cannot be {trust_remote_code!r:.60}. Give true or false."
        ) from None


def _sorted_out(command: str, given: Mapping[str, Any]) -> tuple[ComparisonSettings, dict[str, Any]]:
    """The command's own settings, and those that it shares with a run."""
    fields = comparison_fields(command)
    own = {name: value for name, value in given.items() if name in fields and name in ComparisonSettings.model_fields}
    shared = dotted({name: value for name, value in given.items() if name not in own})
    if unknown := [name for name in shared if name not in fields]:
        raise UsageError(unknown_setting(unknown[0], f"rlhf {command}", fields))
    try:
        return ComparisonSettings(**own), shared
    except ValidationError as error:
        raise UsageError(explain(error)) from None


def _refuse_to_overwrite(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UsageError(f"'{output}' already exists. Choose a new or empty folder.")
    parent = next(place for place in output.resolve().parents if place.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"Cannot write to '{output}': '{parent}' is no writable folder. Change output.")


def _config(command: str, subject: ResolvedModel, given: dict[str, Any], has_other_prompts: bool) -> Config:
    """The settings with which the run evaluated its model, except for those that are given."""
    run, taken = subject.run, (*SAMPLING, *(MEASURING if command == "evaluate" else ()))
    kept = {name: run[name] for name in taken if name in run}
    kept |= {
        name: run[f"evaluation.{name}"] for name in ("temperature", "max_new_tokens") if run.get(f"evaluation.{name}")
    }
    if has_other_prompts:  # read in the encoding of the run's files, a UTF-8 one would give other letters
        kept.pop("encoding", None)
    if given.keys() & {*COUNTS, "evaluation.greedy"} or kept.get("evaluation.duration") == "auto":
        kept = {name: value for name, value in kept.items() if name not in COUNTS}
    if given.keys() & {"temperature", "evaluation.samples"}:
        kept.pop("evaluation.greedy", None)
    inherited = {name: value for name, value in kept.items() if name not in given}
    if not subject.is_trusted and (requests := list(trust.requests_in(inherited))):
        raise trust.refusal(subject.name, requests)
    if command == "generate":
        kept["reward"] = len  # a Config must have one, and nothing calls it
    elif not any(map((kept | given).get, ("reward", "environment"))):
        raise UsageError(f"{_is_no_run(subject)}, so nothing says how to score it. Check the path, or give reward.")
    if given.get("evaluation.duration") == "auto":
        raise UsageError("evaluation.duration is auto, but no training runs beside this. Give a count.")
    return Config(**kept | given, model=subject.model, prompts=[])


def _prompts(
    command: str, own: ComparisonSettings, subject: ResolvedModel, config: Config, options: ReadOptions
) -> HeldOut:
    if own.prompts is None and "prompts" not in subject.run:
        raise UsageError(f"{_is_no_run(subject)}, so it has no held-out prompts. Check the path, or give prompts.")
    if own.prompts is None:
        sets = subject.held_out(options)
    else:
        sets = read_held_out(own.prompts, config.prompt_column, "prompts", options)
    if command == "evaluate" and own.prompts is not None and (training := subject.trained_on(options)):
        warn_of_overlap(training, sets, by_columns=config.environment is not None)
    return {name: prompts[: own.count] for name, prompts in sets.items()} if command == "generate" else sets


def _is_no_run(subject: ResolvedModel) -> str:
    is_missing = isinstance(subject.model, str | os.PathLike) and not os.path.exists(subject.model)
    return (
        f"There is no folder '{subject.name}'" if is_missing else f"'{subject.name}' is no run folder of `rlhf train`"
    )


def _actor(setup: EvaluationSetup, runtime: Runtime, stack: ExitStack) -> Policy:
    """A user's own model goes back to its device, its mode, its layers and its dtypes afterwards."""
    if isinstance(model := setup.source.given, nn.Module):
        stack.callback(nn.Module.to, model, next(model.parameters()).device)
        stack.callback(model.train, model.training)
        for module in model.modules():
            for name, child in module.named_children():
                stack.callback(setattr, module, name, child)
        for weight in model.parameters():
            # As when it is loaded by name. Going to fp32 and back rounds nothing.
            if type(weight) is nn.Parameter and weight.dtype in {torch.bfloat16, torch.float16} - {runtime.dtype}:
                stack.callback(_convert, weight, weight.dtype)
                _convert(weight, torch.float32)
    return Policy(setup.source, setup.config.micro_batch_tokens, runtime)


def _convert(weight: nn.Parameter, dtype: torch.dtype) -> None:
    weight.data = weight.data.to(dtype)


def _share_their_tokens(baseline: EvaluationSetup, model: EvaluationSetup) -> bool:
    theirs, ours = baseline.source, model.source
    fits = theirs.context_length is None or theirs.context_length >= min(ours.context_length or 2**62, _longest(model))
    return fits and (theirs.vocabulary_size, theirs.tokenizer.get_vocab()) == (
        ours.vocabulary_size,
        ours.tokenizer.get_vocab(),
    )


def _longest(setup: EvaluationSetup) -> int:
    if setup.config.has_turns:
        return setup.config.max_episode_tokens or 2**62
    return max(max(env.prompt_lengths()) + env.max_new_tokens for env in setup.plan.envs.values())
