"""This builds what an evaluation runs on from the settings, for training, its workers and `rlhf evaluate` alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from rlhf.config.env import EnvSettings
from rlhf.config.rewards import RewardEntry
from rlhf.config.tree import Config, settings_with_keywords
from rlhf.data.held_out import HeldOut
from rlhf.data.prompts import ReadOptions
from rlhf.data.shapes import fields_of
from rlhf.env.connected import ConnectedEnv
from rlhf.env.connectors import PromptTemplate
from rlhf.env.dialogue import DialogueEnv
from rlhf.env.text import UNLIMITED
from rlhf.episode import Prompt
from rlhf.errors import UsageError
from rlhf.evaluation.evaluators import Evaluator, load_evaluators
from rlhf.evaluation.metrics import check_columns
from rlhf.evaluation.plan import EvaluationPlan
from rlhf.evaluation.reference_source import reference_source
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.hooks import reducers
from rlhf.hooks.events import CallbackSetup
from rlhf.hooks.interfaces import Callback, Connector
from rlhf.hooks.loading import make_all
from rlhf.inference.engine import Cut, Engine
from rlhf.models.loading import ModelSource
from rlhf.models.policy import Policy
from rlhf.models.reference import Reference
from rlhf.redaction import masked
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.scorer import Scorer
from rlhf.rollout.spec import RolloutSpec
from rlhf.runtime.processes import Runtime


@dataclass(frozen=True)
class Hooks:
    """The user's objects that the settings name, loaded."""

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


def read_options(config: Config, hooks: Hooks) -> ReadOptions:
    templates = [connector.template for connector in hooks.connectors if isinstance(connector, PromptTemplate)]
    return ReadOptions(
        encoding=config.encoding,
        continues_final_message=bool(config.chat_template_kwargs.get("continue_final_message")),
        shown_columns=tuple(name for template in templates for name in fields_of(template)),
        has_environment=config.environment is not None,
    )


class EvaluationSetup:
    """A model's files, the hooks and the held-out sets: all that an evaluation needs but the weights."""

    def __init__(self, config: Config, hooks: Hooks, held_out: HeldOut, trains: bool = True) -> None:
        masked(settings_with_keywords(dict(config)))  # registers the secrets, which a worker does not know yet
        self.hooks = hooks
        self.source = ModelSource(config, trains)
        self.reference = reference_source(config, self.source)  # None if it is the policy at step 0
        if template := self.reference and self.reference.template_for_policy():
            config = config.model_copy(update={"chat_template": template})
            self.source = ModelSource(config, trains)
        self.config = config
        evaluation = config.evaluation
        if outside := [id for id in config.stop if isinstance(id, int) and not 0 <= id < self.source.vocabulary_size]:
            raise UsageError(f"stop has the token id {outside[0]}, which the model does not have. Remove it.")
        self._stops = [*config.stop, *self.source.stop_ids(), *(self.reference.stop_ids() if self.reference else ())]
        self._max_new_tokens = evaluation.max_new_tokens or config.max_new_tokens
        count = evaluation.duration
        if evaluation.unit == "tokens" and isinstance(count, int) and count < self._max_new_tokens:
            raise UsageError(
                f"evaluation.duration is {count} tokens, in which no episode is sure to end. "
                f"Raise it to at least max_new_tokens ({self._max_new_tokens})."
            )
        check_columns(held_out, evaluation)
        envs = {name: self.env(prompts) for name, prompts in held_out.items()}
        self.plan = EvaluationPlan(envs, evaluation, config.seed, config.batch_size)
        if self.reference:
            self.reference.refuse_longer_episodes(self.longest_episode(envs.values()))

    def longest_episode(self, envs: Iterable[ConnectedEnv]) -> int:
        """The most tokens that an episode of these environments can have."""
        if self.config.has_turns:
            longest = self.config.max_episode_tokens or UNLIMITED
        else:
            longest = max(max(env.prompt_lengths()) + env.max_new_tokens for env in envs)
        return min(longest, self.source.context_length or UNLIMITED)

    def env(
        self, prompts: Sequence[Prompt], max_new_tokens: int | None = None, with_environment: bool = True
    ) -> ConnectedEnv:
        source = self.source
        turns = self.config if with_environment else self.config.model_copy(update={"environment": None})
        make_env = partial(DialogueEnv, turns=turns) if turns.has_turns else ConnectedEnv
        options = {name: getattr(self.config, name) for name in EnvSettings.model_fields}
        options |= {"stop": self._stops, "max_new_tokens": max_new_tokens or self._max_new_tokens}
        options["context_length"] = source.context_length
        return make_env(source.tokenizer, prompts, self.hooks.connectors, source.vocabulary_size, **options)

    def scorers(
        self,
        training: Sequence[Prompt],
        runtime: Runtime,
        with_judges: bool,
        classifiers: dict[str, Classifier] | None = None,
        drops_unsuited_judges: bool = False,
    ) -> tuple[Scorer, Scorer | None]:
        """The scorer of the rewards, and that of any judges. `Scorer` explains `classifiers`."""
        config = self.config
        envs = list(self.plan.envs.values())
        held_out = [env.prompts for env in envs]

        def load(entries: list[RewardEntry], *data_sets: Sequence[Prompt], drops: bool = False) -> Scorer:
            scorer = Scorer(
                config.model_copy(update={"reward": entries}),
                envs[0].chat,
                config.micro_batch_tokens,
                config.trust_remote_code,
                runtime,
                self.source.tokenizer.decode,
                config.system_prompt,
                classifiers,
            )
            if drops:
                scorer.drop_unsuited(data_sets)
            scorer.adapt_to(list(filter(None, data_sets)))
            return scorer

        rewards = load(config.reward, training, *held_out)
        judges = config.evaluation.judges if with_judges else []
        return rewards, load(judges, *held_out, drops=drops_unsuited_judges) if judges else None

    def runner(
        self, policy: Policy, engine: Engine, reference: Reference | None, scorer: Scorer | None, judges: Scorer | None
    ) -> EvaluationRunner:
        config = self.config
        temperature = None if config.evaluation.greedy else config.evaluation.temperature or config.temperature
        cut = Cut(config.evaluation.top_k, config.evaluation.top_p)
        specs = {
            name: RolloutSpec(env, policy, engine, reference, config.seed, temperature, scorer, judges, cut)
            for name, env in self.plan.envs.items()
        }
        callbacks = CallbackSetup(
            self.hooks.callbacks, self.hooks.reducers, config, policy.model, policy.tokenizer, policy.runtime.rank
        )
        return EvaluationRunner(specs, partial(self.env, with_environment=False), callbacks, config.batch_size)
