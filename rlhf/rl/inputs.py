"""Settings → all that is known before any weights are loaded, so that a mistake costs no wait for them."""

import logging
from dataclasses import dataclass

from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.env import TurnSettings
from rlhf.config.tree import Config
from rlhf.data.held_out import HeldOut, hold_out
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts
from rlhf.env.connected import ConnectedEnv
from rlhf.env.encoding import PromptEncoder
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import (
    HELD_OUT_PROMPTS,
    evaluated_rows,
    held_out_fingerprint,
    read_held_out,
    warn_of_overlap,
)
from rlhf.evaluation.setup import EvaluationSetup, Hooks, read_options
from rlhf.rl.algorithm_choice import chosen
from rlhf.session.stored_data import StoredData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    evaluation: EvaluationSetup
    env: ConnectedEnv  # of the training prompts
    rows: Prompts  # of `prompts`, before any are held out
    overlap: int  # held-out prompts that are also trained on
    algorithm: Algorithm
    stored: StoredData


def read_inputs(config: Config) -> Inputs:
    algorithm, config = chosen(config)
    hooks = Hooks.of(config)
    options = read_options(config, hooks)
    stored = StoredData(config.output, (config.prompts, config.eval_prompts), config.prompt_column, options)
    with stored.explaining_refusals():
        rows = read_prompts(config.prompts, config.prompt_column, options=options)
        training, held_out = split(rows, config, options, stored)
    stored.refuse_if_misread([rows, *held_out.values()], lambda: data_fingerprints(training, held_out))
    with stored.explaining_misrenderings():
        evaluation = EvaluationSetup(config, hooks, held_out)
        env = evaluation.env(training, config.max_new_tokens)
        stored.refuse_if_misrendered(env.encoder, [rows, *held_out.values()])
    if evaluation.source.is_new_run:
        _refuse_idle_settings(config, env)
    _point_out_odd_settings(config)
    has_one_prompt = config.eval_prompts is None and training is rows  # `hold_out` has said so
    says_so = config.evaluation.every > 0 and not has_one_prompt
    shared = warn_of_overlap(training, held_out, says_so, env.has_environment)
    return Inputs(evaluation, env, rows, shared, algorithm, stored)


def data_fingerprints(training: Prompts, held_out: HeldOut) -> dict[str, str]:
    return {"prompts": training.digest(), HELD_OUT_PROMPTS: held_out_fingerprint(held_out)}


def split(rows: Prompts, config: Config, options: ReadOptions, stored: StoredData) -> tuple[Prompts, HeldOut]:
    if config.eval_prompts is not None:
        return rows, read_held_out(config.eval_prompts, config.prompt_column, "eval_prompts", options)
    by_columns = options.has_environment
    if seeded := stored.seeded_split(rows, HELD_OUT_PROMPTS, config.seed, by_columns):
        return seeded[0], {"": seeded[1]}
    training, held_out = hold_out(rows, by_columns)
    return training, {"": evaluated_rows(training, held_out, by_columns)}


def _refuse_idle_settings(config: Config, env: ConnectedEnv) -> None:
    PromptEncoder(env.tokenizer, config).refuse_idle_options()
    of_turns = config.model_dump(include=set(TurnSettings.model_fields), exclude_defaults=True)
    if of_turns and not config.has_turns:
        raise UsageError(f"{min(of_turns)} would have no effect without an environment or tools. Remove it.")
    if config.kl.early_stop and config.update_epochs * config.minibatches == 1:
        raise UsageError(
            "kl.early_stop would have no effect with one step in an iteration. Raise update_epochs or minibatches."
        )


def _point_out_odd_settings(config: Config) -> None:
    if not config.evaluation.every and (idle := config.evaluation.model_dump(exclude_defaults=True).keys() - {"every"}):
        log.warning(f"evaluation.{min(idle)} has no effect on this run, since evaluation.every is 0.")
    if config.warmup_iterations >= config.iterations - config.critic.warmup:
        log.warning("warmup_iterations is as long as the run, so the rate never reaches learning_rate.")
