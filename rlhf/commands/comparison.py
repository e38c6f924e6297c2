"""Loads a model and its baseline for `rlhf evaluate` and `rlhf generate`, with the settings of the model's run."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import nn

from rlhf.commands.inherited import prepare
from rlhf.commands.model_lookup import ResolvedModel, resolve_model
from rlhf.commands.results_folder import check_output
from rlhf.commands.suite import SetRequest, in_set, split
from rlhf.commands.trained_prompts import trained_hashes
from rlhf.config import trust
from rlhf.config.commands import ComparisonSettings, LaunchSettings
from rlhf.config.env import TurnSettings
from rlhf.config.requirements import GAIN, NO_REGRESSION, NONE
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.tree import validated
from rlhf.data.held_out import HeldOut
from rlhf.env.encoding import PromptEncoder
from rlhf.env.text import UNLIMITED
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import warn_of_overlap
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.evaluation.setup import EvaluationSetup, read_options
from rlhf.inference.local_engine import LocalEngine
from rlhf.metrics.console import show_notices
from rlhf.models.loading import ModelSource
from rlhf.models.policy import Policy
from rlhf.models.reference import ModelReference, Reference
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.scorer import Scorer
from rlhf.runtime.processes import Runtime
from rlhf.session.saved_models import with_saved_models

log = logging.getLogger(__name__)


class Side(NamedTuple):
    setup: EvaluationSetup
    runner: EvaluationRunner
    iteration: int  # after which its model was saved


class ComparedSet(NamedTuple):
    name: str  # empty, except in a suite
    sides: dict[str, Side]  # `before`, if there is a baseline, and then `after`
    overlap: dict[str, int]  # for each of its held-out sets, the prompts that some stage of the model has trained on
    has_own_reward: bool  # every part of it is then meant for this set


class Comparison(NamedTuple):
    options: ComparisonSettings  # with `require` resolved
    model: str
    baseline: str | None
    sets: list[ComparedSet]
    runtime: Runtime
    progress: bool


@contextmanager
def load_comparison(command: str, arguments: Mapping[str, Any]) -> Iterator[Comparison]:
    """All that can be refused without the models' weights is refused first, in every set."""
    options, shared, requests = split(command, arguments)
    if options.output:
        check_output(Path(options.output))
    is_evaluation = command == "evaluate"
    with ExitStack() as stack:
        is_trusted = trust.is_given(shared)
        model = resolve_model(options.model, options.checkpoint, is_trusted, stack, shared.get("revision"))
        is_auto = options.baseline == "auto"
        baseline_name = model.default_baseline() if is_auto else options.baseline
        baseline = None if baseline_name is None else resolve_model(baseline_name, None, is_trusted, stack)
        options.require = _requirements(options, baseline)
        hardware = {name: shared[name] for name in shared if name in (*RuntimeSettings.model_fields, "progress")}
        launch = validated(LaunchSettings, hardware, f"rlhf {command}")
        runtime = Runtime(launch)
        show_notices(runtime.is_main, launch.progress)
        if model.run_settings and is_auto and not baseline:
            log.warning("The run started from a model in memory, so nothing is compared. Give that one as baseline.")
        stack.enter_context(runtime.failing_together())
        scratch = Path(stack.enter_context(TemporaryDirectory()))

        models = {"before": baseline, "after": model} if baseline else {"after": model}
        setups = []
        overlaps = []
        for request in requests:
            with in_set(request.name):
                config, hooks, held_out = prepare(request, model, is_evaluation)
                config = with_saved_models(config, runtime, scratch)
                if not is_evaluation:
                    held_out = {name: prompts[: options.count] for name, prompts in held_out.items()}
                setup = EvaluationSetup(config, hooks, held_out, trains=False)
                _refuse_unused(request.settings, setup)
                before = {"before": _baseline_setup(baseline, model, is_auto, setup, held_out)} if baseline else {}
                setups.append(before | {"after": setup})
                overlaps.append(_overlap(model, request, setup, held_out) if is_evaluation else {})
        with runtime.loading():
            scorers = _scorers(requests, [each["after"] for each in setups], runtime, is_evaluation)
            policies = {side: _load_policy(setup, runtime, stack) for side, setup in setups[0].items()}
            sources = [each["after"].reference for each in setups]
            other = next((source.load(runtime) for source in sources if source), None)
        start = model.start_fingerprint if is_auto and "load_in_4bit" not in shared else None
        if baseline and start not in (None, policies["before"].fingerprint):
            raise UsageError(
                f"'{baseline_name}' is no longer the model that '{model.name}' started from, so a gain over it "
                "is not the run's. Give as baseline the model to compare with, or null for none."
            )

        engines = {side: LocalEngine(policy, setups[0][side].config) for side, policy in policies.items()}
        sets = []
        for request, by_side, own_scorers, overlap in zip(requests, setups, scorers, overlaps, strict=True):
            # Both sides' KL is from a teacher or a reference_model. Without one, the model's is from the baseline.
            references: dict[str, Reference | None] = {
                side: other if setup.reference else None for side, setup in by_side.items()
            }
            if baseline and is_evaluation and not references["after"]:
                references["after"] = _as_reference(policies["before"], by_side["before"].source, by_side["after"])
            sides = {
                side: Side(
                    setup,
                    setup.runner(policies[side], engines[side], references[side], *own_scorers),
                    models[side].saved_note("iteration", 0),
                )
                for side, setup in by_side.items()
            }
            sets.append(ComparedSet(request.name, sides, overlap, "reward" in request.own))
        yield Comparison(options, model.name, baseline.name if baseline else None, sets, runtime, launch.progress)


def _requirements(options: ComparisonSettings, baseline: ResolvedModel | None) -> list[str]:
    """A suite with sets is a gate. So it lets a regression pass, or does without a baseline, only if it is told to."""
    given = options.require or []
    is_gate = bool(options.sets) and NONE not in given
    if not baseline and (comparing := {NO_REGRESSION, GAIN}.intersection(given)):
        raise UsageError(f"require has {min(comparing)}, but there is no model to compare with. Give baseline.")
    if not baseline and is_gate and not given:
        raise UsageError(
            "There is no model to compare with, so the suite would pass anything. Give baseline, a threshold in "
            "require, or require none."
        )
    implied = [NO_REGRESSION] if is_gate and baseline and GAIN not in given else []
    return list(dict.fromkeys(text for text in (*implied, *given) if text != NONE))


def _refuse_unused(given: Mapping[str, Any], setup: EvaluationSetup) -> None:
    if "chat_template_kwargs" in given:
        PromptEncoder(setup.source.tokenizer, setup.config).refuse_unused_options()
    for name in TurnSettings.model_fields:
        if given.get(name) and not setup.config.has_turns:
            raise UsageError(f"{name} would have no effect without an environment or tools. Remove it.")


def _baseline_setup(
    baseline: ResolvedModel, model: ResolvedModel, is_auto: bool, setup: EvaluationSetup, held_out: HeldOut
) -> EvaluationSetup:
    """A run's starting model may have no tokenizer of its own, or another than the run was given."""
    tokenizer = setup.source.tokenizer if is_auto or not isinstance(baseline.model, str) else None
    changes = {"model": baseline.model, "tokenizer": tokenizer, "revision": model.start_revision if is_auto else None}
    return EvaluationSetup(setup.config.model_copy(update=changes), setup.hooks, held_out, trains=False)


def _overlap(model: ResolvedModel, request: SetRequest, setup: EvaluationSetup, held_out: HeldOut) -> dict[str, int]:
    options = read_options(setup.config, setup.hooks)
    trained = trained_hashes(model, options, may_read_data=request.prompts is not None)
    by_columns = options.has_environment
    return {name: warn_of_overlap(trained, {name: rows}, by_columns=by_columns) for name, rows in held_out.items()}


def _scorers(
    requests: Sequence[SetRequest], setups: Sequence[EvaluationSetup], runtime: Runtime, is_evaluation: bool
) -> list[tuple[Scorer | None, Scorer | None]]:
    """Each set's rewards and judges. Sets that have the same reward model share its weights."""
    classifiers: dict[str, Classifier] = {}
    scorers: list[tuple[Scorer | None, Scorer | None]] = []
    for request, setup in zip(requests, setups, strict=True):
        judges_are_the_runs = request.prompts is not None and "evaluation.judges" not in request.settings
        with in_set(request.name):
            scorers.append(
                setup.scorers([], runtime, True, classifiers, judges_are_the_runs) if is_evaluation else (None, None)
            )
    return scorers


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
