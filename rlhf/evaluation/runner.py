"""What an evaluation asks of a model. It is the same in the training processes and in a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from rlhf.env.connected import ConnectedEnv
from rlhf.episode import ENVIRONMENT, Episode, EpisodeId, Prompt
from rlhf.evaluation.trials import MetricNames
from rlhf.hooks.events import CallbackOutput, CallbackSetup, EventDispatcher
from rlhf.rewards.scorer import Scorer
from rlhf.rollout.runner import RolloutRunner
from rlhf.rollout.spec import RolloutSpec
from rlhf.utils.seeding import Stream


class EvaluationBatch(NamedTuple):
    episodes: list[Episode]
    callback_outputs: list[CallbackOutput]


@dataclass(frozen=True)
class EvaluationRunner:
    """Each method is collective. Every evaluation draws the same random numbers, so a change is the policy's."""

    specs: Mapping[str, RolloutSpec]  # by the held-out set's name, which is empty for a lone set
    make_env: Callable[[Sequence[Prompt], int | None], ConnectedEnv]  # for other prompts, and their max_new_tokens
    callbacks: CallbackSetup
    batch_size: int  # so that it takes no more memory than training does

    @property
    def spec(self) -> RolloutSpec:
        """The sets' specs differ only in their environment."""
        return next(iter(self.specs.values()))

    @property
    def names(self) -> MetricNames:
        spec = self.spec
        rewards = spec.scorer.names if spec.scorer else []
        judges = spec.judges.names if spec.judges else []
        weights = [reward.entry.weight for reward in spec.scorer.rewards] if spec.scorer else []
        if spec.env.has_environment:
            return MetricNames([*rewards, ENVIRONMENT], judges, [*weights, 1.0])
        return MetricNames(rewards, judges, weights)

    def roll_out(self, iteration: int, name: str, numbers: Sequence[int], budget: int | None) -> EvaluationBatch:
        """These episodes of the held-out set `name`. Episode n of a set of P prompts is of the row n mod P."""
        spec = self.specs[name]
        index = list(self.specs).index(name)
        fresh = [spec.env.reset(n % len(spec.env), id=EpisodeId(Stream.EVALUATION, index, n)) for n in numbers]
        return self._in_batches(spec, fresh, lambda: EventDispatcher(self.callbacks, iteration, True, name), budget)

    def generate(
        self, prompts: Sequence[Prompt], first: EpisodeId, temperature: float | None, max_new_tokens: int | None
    ) -> list[Episode]:
        """They go through the connectors, but no callback is told of them, and nothing scores them."""
        env = self._env(prompts, max_new_tokens)
        fresh = [env.reset(row, id=first._replace(number=first.number + row)) for row in range(len(env))]
        spec = replace(self.spec, env=env, temperature=temperature, scorer=None)
        return self._in_batches(spec, fresh, lambda: EventDispatcher(CallbackSetup(), 0, True), None).episodes

    def score(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[float | None]:
        env = self._env(prompts, None)
        scorer = cast(Scorer, self.spec.scorer)
        runtime = self.spec.policy.runtime

        def local_scores() -> list[float | None]:
            scorer.check_columns(prompts[0].columns)
            episodes = [
                env.with_completion(row, completions[row]) for row in runtime.local_share(range(len(env)), lambda _: 1)
            ]
            return [scores.score for scores in scorer.score(episodes)]

        with scorer.ready():
            return [score for share in runtime.attempt(local_scores) for score in share]

    def _env(self, prompts: Sequence[Prompt], max_new_tokens: int | None) -> ConnectedEnv:
        """It is made in an attempt, so that the run can be saved if a prompt is refused."""
        return self.spec.policy.runtime.attempt_locally(lambda: self.make_env(prompts, max_new_tokens))

    def _in_batches(
        self, spec: RolloutSpec, fresh: list[Episode], events: Callable[[], EventDispatcher], budget: int | None
    ) -> EvaluationBatch:
        result = EvaluationBatch([], [])
        for start in range(0, len(fresh), self.batch_size):
            rollout = RolloutRunner(spec, events()).run(fresh[start : start + self.batch_size], budget)
            result.episodes.extend(rollout.episodes)
            result.callback_outputs.extend(rollout.callback_outputs)
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        """The main process names the method, and every process runs it."""
        return getattr(self, method)(*arguments)
