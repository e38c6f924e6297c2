"""Loads a model and its baseline for `rlhf evaluate` and `rlhf generate`, with the settings of the model's run."""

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
from rlhf.commands.model_lookup import ResolvedModel, resolve_model
from rlhf.commands.results_folder import check_output
from rlhf.config.commands import MEASURING, SAMPLING, ComparisonSettings, comparison_fields
from rlhf.config.env import TurnSettings
from rlhf.config.rewards import is_entry_setting
from rlhf.config.tree import Config, dotted, unknown_setting, validated
from rlhf.data.held_out import HeldOut
from rlhf.data.prompts import ReadOptions
from rlhf.env.encoding import PromptEncoder
from rlhf.env.text import UNLIMITED
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import read_held_out, warn_of_overlap
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.evaluation.setup import EvaluationSetup, Hooks, read_options
from rlhf.hooks import state
from rlhf.inference.local_engine import LocalEngine
from rlhf.metrics.console import show_notices
from rlhf.models.loading import ModelSource
from rlhf.models.policy import Policy
from rlhf.models.reference import ModelReference, Reference
from rlhf.runtime.processes import Runtime

log = logging.getLogger(__name__)

EPISODE_COUNT_SETTINGS = ("evaluation.duration", "evaluation.unit", "evaluation.samples")
CUTS = ("evaluation.top_p", "evaluation.top_k")


class ComparedModel(NamedTuple):
    resolved: ResolvedModel
    setup: EvaluationSetup
    runner: EvaluationRunner


@contextmanager
def load_comparison(
    command: str, arguments: Mapping[str, Any]
) -> Iterator[tuple[ComparisonSettings, dict[str, ComparedModel]]]:
    """Yields the command's options and the sides: `before`, if there is a baseline, and then `after`."""
    options, settings = _split_arguments(command, arguments)
    if options.output:
        check_output(Path(options.output))
    is_evaluation = command == "evaluate"
    with ExitStack() as stack:
        trust_remote_code = _parse_trust(settings.get("trust_remote_code", False))
        model = resolve_model(options.model, options.checkpoint, trust_remote_code, stack, settings.get("revision"))
        is_auto = options.baseline == "auto"
        baseline_name = model.started_from if is_auto else options.baseline
        baseline = None if baseline_name is None else resolve_model(baseline_name, None, trust_remote_code, stack)
        config = _config(is_evaluation, model, settings, has_other_prompts=options.prompts is not None)
        runtime = Runtime(config)
        show_notices(runtime.is_main, config.progress)
        if model.run_settings and is_auto and not baseline:
            log.warning("The run started from a model in memory, so nothing is compared. Give that one as baseline.")
        stack.enter_context(runtime.failing_together())

        hooks = Hooks.of(config)
        held_out = _prompts(is_evaluation, options, model, config, read_options(config, hooks))
        state.restore(hooks.connectors, model.saved_note("connectors", "{}"))
        setup = EvaluationSetup(config, hooks, held_out, trains=False)
        if "chat_template_kwargs" in settings:
            PromptEncoder(setup.source.tokenizer, config).refuse_unused_options()
        for name in TurnSettings.model_fields:
            if settings.get(name) and not config.has_turns:
                raise UsageError(f"{name} would have no effect without an environment or tools. Remove it.")
        if baseline:
            # A run's starting model may have no tokenizer of its own, or another than the run was given.
            tokenizer = setup.source.tokenizer if is_auto or not isinstance(baseline.model, str) else None
            revision = model.start_revision if is_auto else None
            changes = {"model": baseline.model, "tokenizer": tokenizer, "revision": revision}
            baseline_setup = EvaluationSetup(config.model_copy(update=changes), hooks, held_out, trains=False)
        with runtime.loading():
            scorers = setup.scorers([], runtime, True) if is_evaluation else (None, None)
            if baseline:
                baseline_policy = _load_policy(baseline_setup, runtime, stack)
            policy = _load_policy(setup, runtime, stack)
            other = setup.reference.load(runtime) if setup.reference else None

        sides = {}
        reference: Reference | None = other  # a teacher or a reference_model, from which both sides' KL is measured
        if baseline:
            has_changed = model.start_fingerprint not in (None, baseline_policy.fingerprint)
            if has_changed and is_auto and "load_in_4bit" not in settings:
                raise UsageError(
                    f"'{baseline_name}' is no longer the model that '{model.name}' started from, so a gain over it "
                    "is not the run's. Give as baseline the model to compare with, or null for none."
                )
            if is_evaluation and not other:
                reference = _as_reference(baseline_policy, baseline_setup.source, setup)
            engine = LocalEngine(baseline_policy, baseline_setup.config)
            runner = baseline_setup.runner(baseline_policy, engine, other, *scorers)
            sides["before"] = ComparedModel(baseline, baseline_setup, runner)
        runner = setup.runner(policy, LocalEngine(policy, config), reference, *scorers)
        sides["after"] = ComparedModel(model, setup, runner)
        yield options, sides


def _parse_trust(trust_remote_code: Any) -> bool:
    """As a flag it is text, and 'false' must not pass for true."""
    try:
        return TypeAdapter(bool).validate_python(trust_remote_code)
    except ValidationError:
        raise UsageError(
            f"The setting 'trust_remote_code' cannot be {trust_remote_code!r:.60}. Give true or false."
        ) from None


def _split_arguments(command: str, arguments: Mapping[str, Any]) -> tuple[ComparisonSettings, dict[str, Any]]:
    """The command's own options, and by dotted name the settings that it shares with a run."""
    fields = comparison_fields(command)
    options = {
        name: arguments[name] for name in arguments if name in fields and name in ComparisonSettings.model_fields
    }
    settings = dotted({name: arguments[name] for name in arguments if name not in options})
    for name in settings:
        if name not in fields and not ("reward" in fields and is_entry_setting(name)):
            raise UsageError(unknown_setting(name, f"rlhf {command}", fields))
    return validated(ComparisonSettings, options, f"rlhf {command}"), settings


def _config(is_evaluation: bool, model: ResolvedModel, overrides: dict[str, Any], has_other_prompts: bool) -> Config:
    """The settings with which the run evaluated its model, with the user's overrides."""
    run = model.run_settings
    ignored = set(overrides)
    if has_other_prompts:  # the encoding of the run's files would misread a UTF-8 one
        ignored.add("encoding")
    if ignored & {*EPISODE_COUNT_SETTINGS, "evaluation.greedy"} or run.get("evaluation.duration") == "auto":
        ignored.update(EPISODE_COUNT_SETTINGS)
    if overrides.keys() & {"temperature", "evaluation.samples", *CUTS}:
        ignored.add("evaluation.greedy")
    if "evaluation.greedy" in overrides:
        ignored.update(CUTS)
    names = (*SAMPLING, *MEASURING) if is_evaluation else SAMPLING
    inherited = {name: run[name] for name in names if name in run and name not in ignored}
    for name in ("temperature", "max_new_tokens"):
        if value := run.get(f"evaluation.{name}"):
            inherited[name] = value
    if not model.is_trusted and (requests := list(trust.requests_in(inherited))):
        raise trust.refusal(model.name, requests)

    settings = inherited | overrides
    if not is_evaluation:
        settings["reward"] = len  # a Config must have a reward, and `generate` never calls it
    elif settings.get("teacher") is not None:
        settings["algorithm"] = "distill"  # a Config takes a teacher only with that
    elif not (settings.get("reward") or settings.get("environment")):
        raise UsageError(f"{_why_not_a_run(model)}, so nothing says how to score it. Check the path, or give reward.")
    if settings.get("evaluation.duration") == "auto":
        raise UsageError("evaluation.duration is auto, but no training runs beside this. Give a count.")
    return Config(**settings, model=model.model, prompts=[])


def _prompts(
    is_evaluation: bool, options: ComparisonSettings, model: ResolvedModel, config: Config, reading: ReadOptions
) -> HeldOut:
    if options.prompts is not None:
        sets = read_held_out(options.prompts, config.prompt_column, "prompts", reading)
        if is_evaluation and (training := model.training_prompts(reading)):
            warn_of_overlap(training, sets, by_columns=reading.has_environment)
    elif "prompts" in model.run_settings:
        sets = model.held_out(reading)
    else:
        raise UsageError(f"{_why_not_a_run(model)}, so it has no held-out prompts. Check the path, or give prompts.")
    return sets if is_evaluation else {name: prompts[: options.count] for name, prompts in sets.items()}


def _why_not_a_run(model: ResolvedModel) -> str:
    if isinstance(model.model, str | os.PathLike) and not os.path.exists(model.model):
        return f"There is no folder '{model.name}'"
    return f"'{model.name}' is no run folder of `rlhf train`"


def _load_policy(setup: EvaluationSetup, runtime: Runtime, stack: ExitStack) -> Policy:
    """When `stack` closes, a model that the user loaded gets back its device, its mode, its layers and its dtypes."""
    model = setup.source.given
    if isinstance(model, nn.Module):
        stack.callback(nn.Module.to, model, next(model.parameters()).device)
        stack.callback(model.train, model.training)
        for module in model.modules():
            for name, child in module.named_children():
                stack.callback(setattr, module, name, child)
        for weight in model.parameters():
            # A model that is loaded by name gets the same dtypes. Going to fp32 and back rounds nothing.
            if type(weight) is nn.Parameter and weight.dtype in {torch.bfloat16, torch.float16} - {runtime.dtype}:
                stack.callback(_convert, weight, weight.dtype)
                _convert(weight, torch.float32)
    return Policy(setup.source, setup.config.micro_batch_tokens, runtime)


def _convert(weight: nn.Parameter, dtype: torch.dtype) -> None:
    weight.data = weight.data.to(dtype)


def _as_reference(baseline: Policy, source: ModelSource, setup: EvaluationSetup) -> Reference | None:
    """The baseline must be able to score every episode of the model: it needs the same tokens, and enough context."""
    model = setup.source
    has_room = (source.context_length or UNLIMITED) >= setup.longest_episode(setup.plan.envs.values())
    has_same_size = source.vocabulary_size == model.vocabulary_size
    if has_room and has_same_size and source.tokenizer.get_vocab() == model.tokenizer.get_vocab():
        return ModelReference(baseline.network)
    log.warning("The baseline has other tokens or a shorter context, so there is no KL between the two.")
    return None
