"""Reads all that a run can know before it loads any weights, so that a mistake is reported without that wait."""

import logging
from dataclasses import dataclass

from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.engine import VLLM
from rlhf.config.env import TurnSettings
from rlhf.config.tree import Config
from rlhf.data.held_out import HeldOut, hashes
from rlhf.data.mixture import read_sets
from rlhf.data.prompts import Prompts
from rlhf.env.connected import ConnectedEnv, is_order_sensitive
from rlhf.env.encoding import PromptEncoder
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import (
    HELD_OUT_PROMPTS,
    held_out_fingerprint,
    read_held_out,
    split_off,
    warn_of_overlap,
)
from rlhf.evaluation.setup import EvaluationSetup, Hooks, read_options
from rlhf.rl.algorithm_choice import build_algorithm
from rlhf.session.history import trained_before
from rlhf.session.stored_data import StoredData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    evaluation: EvaluationSetup
    env: ConnectedEnv  # over the training prompts
    rows: Prompts  # all of `prompts`, including any that are held out
    overlap: int  # held-out prompts that are also trained on
    trained_hashes: set[int]  # of the prompts that this run or an earlier stage trains on
    algorithm: Algorithm
    stored: StoredData


def read_inputs(config: Config) -> Inputs:
    algorithm, config = build_algorithm(config)
    hooks = Hooks.of(config)
    options = read_options(config, hooks)
    sources = config.prompts, config.eval_prompts
    stored = StoredData(config.output, sources, config.prompt_column, options, branch_from=config.branch_from)
    by_columns = options.has_environment
    with stored.explaining_refusals():
        training = rows = read_sets(config.prompts, config.prompt_column, "prompts", options=options)
        if config.eval_prompts is not None:
            held_out = read_held_out(config.eval_prompts, config.prompt_column, "eval_prompts", options)
        elif seeded := stored.seeded_split(rows, HELD_OUT_PROMPTS, config.seed, by_columns):
            training = seeded[0]
            held_out = {"": seeded[1]}
        else:
            training, held_out = split_off(rows, by_columns)
    data_sets = [rows, *held_out.values()]
    stored.refuse_if_misread(data_sets, lambda: data_fingerprints(training, held_out))
    with stored.explaining_misrenderings():
        evaluation = EvaluationSetup(config, hooks, held_out)
        env = evaluation.env(training, config.max_new_tokens)
        stored.refuse_if_misrendered(env.encoder, data_sets)
    if evaluation.reference:
        evaluation.reference.refuse_longer_episodes(evaluation.longest_episode([env]))
    if evaluation.source.is_new_run:
        _refuse_unused_settings(config, env)
    _refuse_state_ahead_of_checkpoints(config, hooks)
    _warn_of_unused_settings(config)
    has_one_prompt = config.eval_prompts is None and training is rows  # `hold_out` has warned of that
    should_warn = config.evaluation.every > 0 and not has_one_prompt
    trained = trained_before(dict(config)).union(hashes(training, by_columns))
    overlap = warn_of_overlap(trained, held_out, should_warn, env.has_environment)
    return Inputs(evaluation, env, rows, overlap, trained, algorithm, stored)


def data_fingerprints(training: Prompts, held_out: HeldOut) -> dict[str, str]:
    return {"prompts": training.digest(), HELD_OUT_PROMPTS: held_out_fingerprint(held_out)}


def _refuse_unused_settings(config: Config, env: ConnectedEnv) -> None:
    PromptEncoder(env.tokenizer, config).refuse_unused_options()
    turn_settings = config.model_dump(include=set(TurnSettings.model_fields), exclude_defaults=True)
    if turn_settings and not config.has_turns:
        raise UsageError(f"{min(turn_settings)} would have no effect without an environment or tools. Remove it.")
    if config.kl.early_stop and config.update_epochs * config.minibatches == 1:
        raise UsageError(
            "kl.early_stop would have no effect with one step in an iteration. Raise update_epochs or minibatches."
        )


def _refuse_state_ahead_of_checkpoints(config: Config, hooks: Hooks) -> None:
    for connector in filter(is_order_sensitive, hooks.connectors if config.max_staleness else ()):
        raise UsageError(
            f"The connector {type(connector).__name__} keeps a state and sees every turn. With max_staleness, that "
            "state would depend on timing, and a checkpoint would count episodes that are played again. Set "
            "max_staleness to 0."
        )


def _warn_of_unused_settings(config: Config) -> None:
    for_own_server = {"devices", "tensor_parallel_size", "flags", "executable"}
    unused = set() if config.engine == VLLM else set(config.vllm.model_dump(exclude_defaults=True))
    if config.teacher_is_served:
        unused -= {"api_key_env", "timeout"}
    if unused := unused & for_own_server if config.uses_vllm else unused:
        log.warning(f"vllm.{min(unused)} has no effect on this run, since engine is not '{VLLM}'.")
    changed = config.evaluation.model_dump(exclude_defaults=True).keys() - {"every"}
    if changed and not config.evaluation.every:
        log.warning(f"evaluation.{min(changed)} has no effect on this run, since evaluation.every is 0.")
    if config.warmup_iterations >= config.iterations - config.critic.warmup:
        log.warning("warmup_iterations is as long as the run, so the schedule never reaches learning_rate.")
