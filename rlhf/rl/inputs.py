"""Settings → all that is known before any weights are loaded, so that a mistake costs no wait for them."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.env import EnvSettings, TurnSettings
from rlhf.config.rewards import RewardEntry
from rlhf.config.tree import Config, settings_with_keywords
from rlhf.data.held_out import MOST_HELD_OUT, HeldOut, each_once, hold_out, overlap
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts
from rlhf.data.shapes import fields_of
from rlhf.env.connected import ConnectedEnv
from rlhf.env.connectors import PromptTemplate
from rlhf.env.dialogue import DialogueEnv
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Prompt
from rlhf.errors import UsageError
from rlhf.evaluation.evaluators import Evaluator, load_evaluators
from rlhf.evaluation.metrics import check_columns
from rlhf.evaluation.plan import EvaluationPlan
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.hooks import reducers
from rlhf.hooks.events import Audience
from rlhf.hooks.interfaces import Callback, Connector
from rlhf.hooks.loading import make_all
from rlhf.models.loading import ModelSource
from rlhf.models.policy import Policy
from rlhf.rewards.scorer import Scorer
from rlhf.rl.algorithm_choice import chosen
from rlhf.rollout.runner import RolloutSpec
from rlhf.runtime.processes import Runtime
from rlhf.session.stored_data import StoredData
from rlhf.utils.redaction import masked

log = logging.getLogger(__name__)

HELD_OUT_PROMPTS = "held-out prompts"  # the name of their fingerprint
# These begin the keys of an evaluation.
TAKEN_NAMES = ("reward", "kl", "length", "turns", "tools", "text", "policy", "judge", "by")


@dataclass(frozen=True)
class Hooks:
    callbacks: list[Callback]
    connectors: list[Connector]
    evaluators: list[Evaluator]
    reducers: reducers.Table

    @staticmethod
    def of(config: Config) -> "Hooks":
        return Hooks(
            make_all(config.callbacks, Callback),
            make_all(config.connectors, Connector),
            load_evaluators(config.evaluation.evaluators),
            reducers.table(config.reducers),
        )


class EvaluationSetup:
    """A model's files, the hooks and the held-out sets: all that an evaluation needs but the weights."""

    def __init__(self, config: Config, hooks: Hooks, held_out: HeldOut, trains: bool = True) -> None:
        masked(settings_with_keywords(dict(config)))  # an evaluation worker has yet to learn of the secrets
        self.config, self.hooks, self.source = config, hooks, ModelSource(config, trains)
        known, evaluation = self.source.vocabulary_size, config.evaluation
        if outside := [id for id in config.stop if isinstance(id, int) and not 0 <= id < known]:
            raise UsageError(f"stop has the token id {outside[0]}, which the model does not have. Remove it.")
        self._stops = [*config.stop, *self.source.stop_ids()]
        self._new_tokens = evaluation.max_new_tokens or config.max_new_tokens
        if evaluation.unit == "tokens" and isinstance(count := evaluation.duration, int) and count < self._new_tokens:
            raise UsageError(
                f"evaluation.duration is {count} tokens, in which no episode is sure to end. "
                f"Raise it to at least max_new_tokens ({self._new_tokens})."
            )
        check_columns(held_out, evaluation)
        envs = {name: self.env(prompts) for name, prompts in held_out.items()}
        self.plan = EvaluationPlan(envs, evaluation, config.seed, config.batch_size)

    def env(
        self, prompts: Sequence[Prompt], max_new_tokens: int | None = None, with_environment: bool = True
    ) -> ConnectedEnv:
        source = self.source
        turns = self.config if with_environment else self.config.model_copy(update={"environment": None})
        kind = partial(DialogueEnv, turns=turns) if turns.has_turns else ConnectedEnv
        options = {name: getattr(self.config, name) for name in EnvSettings.model_fields}
        options |= {"stop": self._stops, "max_new_tokens": max_new_tokens or self._new_tokens}
        options["context_length"] = source.context_length
        return kind(source.tokenizer, prompts, self.hooks.connectors, source.vocabulary_size, **options)

    def scorers(self, training: Sequence[Prompt], runtime: Runtime, with_judges: bool) -> tuple[Scorer, Scorer | None]:
        """The reward, and any judges."""
        config, envs = self.config, list(self.plan.envs.values())

        def scorer(entries: list[RewardEntry], data_sets: list[Sequence[Prompt]]) -> Scorer:
            settings = config.model_copy(update={"reward": entries})
            options = (envs[0].chat, runtime.pass_tokens(config.micro_batch_tokens), config.trust_remote_code, runtime)
            made = Scorer(settings, *options, self.source.tokenizer.decode, config.system_prompt)
            made.adapt_to(data_sets)
            return made

        held_out: list[Sequence[Prompt]] = [env.prompts for env in envs]
        reward, judges = scorer(config.reward, [*filter(None, [training]), *held_out]), config.evaluation.judges
        return reward, scorer(judges, held_out) if judges and with_judges else None

    def player(self, actor: Policy, scorer: Scorer | None, judges: Scorer | None) -> EvaluationRunner:
        config, hooks = self.config, self.hooks
        temperature = None if config.evaluation.greedy else config.evaluation.temperature or config.temperature
        game = partial(
            RolloutSpec, actor=actor, seed=config.seed, temperature=temperature, scorer=scorer, judges=judges
        )
        audience = Audience(hooks.callbacks, hooks.reducers, config, actor.model, actor.tokenizer, actor.runtime.rank)
        return EvaluationRunner(
            {name: game(env) for name, env in self.plan.envs.items()},
            partial(self.env, with_environment=False),
            audience,
            config.batch_size,
        )


@dataclass(frozen=True)
class Inputs:
    stage: EvaluationSetup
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
        stage = EvaluationSetup(config, hooks, held_out)
        env = stage.env(training, config.max_new_tokens)
        stored.refuse_if_misrendered(env.encoder, [rows, *held_out.values()])
    if stage.source.is_new_run:
        _refuse_idle_settings(config, env)
    _point_out_odd_settings(config)
    has_one_prompt = config.eval_prompts is None and training is rows  # `hold_out` has said so
    says_so = config.evaluation.every > 0 and not has_one_prompt
    shared = point_out_overlap(training, held_out, says_so, env.has_environment)
    return Inputs(stage, env, rows, shared, algorithm, stored)


def read_options(config: Config, hooks: Hooks) -> ReadOptions:
    templates = [connector.template for connector in hooks.connectors if isinstance(connector, PromptTemplate)]
    return ReadOptions(
        encoding=config.encoding,
        continues_final_message=bool(config.chat_template_kwargs.get("continue_final_message")),
        shown_columns=tuple(name for template in templates for name in fields_of(template)),
        has_environment=config.environment is not None,
    )


def data_fingerprints(training: Prompts, held_out: HeldOut) -> dict[str, str]:
    return {"prompts": training.digest(), HELD_OUT_PROMPTS: held_out_fingerprint(held_out)}


def held_out_fingerprint(held_out: HeldOut) -> str:
    return " ".join(f"{name} {prompts.digest()}".strip() for name, prompts in held_out.items())


def point_out_overlap(training: Prompts, held_out: HeldOut, says_so: bool = True, by_columns: bool = False) -> int:
    shared = overlap(training, held_out, by_columns)
    if shared and says_so:
        log.warning(
            f"{len(shared)} of {sum(map(len, held_out.values()))} held-out prompts are also trained on, so the "
            f"evaluation may flatter the model. The first is {shared[0].origin}."
        )
    return len(shared)


def split(rows: Prompts, config: Config, options: ReadOptions, stored: StoredData) -> tuple[Prompts, HeldOut]:
    if config.eval_prompts is not None:
        return rows, read_held_out(config.eval_prompts, config.prompt_column, "eval_prompts", options)
    by_columns = options.has_environment
    if seeded := stored.seeded_split(rows, HELD_OUT_PROMPTS, config.seed, by_columns):
        return seeded[0], {"": seeded[1]}
    training, held_out = hold_out(rows, by_columns)
    return training, {"": played_rows(training, held_out, by_columns)}


def played_rows(training: Prompts, held_out: Prompts, by_columns: bool) -> Prompts:
    """Of what `hold_out` gave, each prompt once. The copies of a lone prompt are all that an evaluation has."""
    return held_out[:MOST_HELD_OUT] if held_out is training else each_once(held_out, by_columns)


def read_held_out(source: Any, column: str | None, setting: str, options: ReadOptions) -> HeldOut:
    if not isinstance(source, Mapping):
        return {"": read_prompts(source, column, setting, held_out=True, options=options)}
    for name in source or [""]:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,64}", name) or name in (*TAKEN_NAMES, "prompt"):
            raise UsageError(
                f"{setting} maps names to held-out sets, and {name!r:.70} cannot be one. Use letters, digits, - and _, "
                f"and none of prompt, {', '.join(TAKEN_NAMES)}."
            )
    return {
        name: read_prompts(rows, column, f"{setting}.{name}", held_out=True, options=options)
        for name, rows in source.items()
    }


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
