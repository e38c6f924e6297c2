"""The runner samples and scores for an evaluation. It is the same in the training processes and in a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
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
        weights = {reward.name: reward.entry.weight for reward in spec.scorer.rewards} if spec.scorer else {}
        if spec.env.has_environment:
            weights[ENVIRONMENT] = 1.0
        return MetricNames(list(weights), spec.judges.names if spec.judges else [], list(weights.values()))

    def roll_out(self, iteration: int, name: str, numbers: Sequence[int], budget: int | None) -> EvaluationBatch:
        """Sample these episodes of the held-out set `name`. Episode n of a set of P prompts uses row n mod P."""
        spec = self.specs[name]
        index = list(self.specs).index(name)
        episodes = [spec.env.reset(n % len(spec.env), id=EpisodeId(Stream.EVALUATION, index, n)) for n in numbers]
        return self._in_batches(spec, episodes, lambda: EventDispatcher(self.callbacks, iteration, True, name), budget)

    def generate(
        self, prompts: Sequence[Prompt], first: EpisodeId, temperature: float | None, max_new_tokens: int | None
    ) -> list[Episode]:
        """Sample for an evaluator. The connectors apply, but no callback is called, and nothing is scored."""
        env = self._env(prompts, max_new_tokens)
        episodes = [env.reset(row, id=first._replace(number=first.number + row)) for row in range(len(env))]
        spec = replace(self.spec, env=env, temperature=temperature, scorer=None)
        return self._in_batches(spec, episodes, lambda: EventDispatcher(CallbackSetup(), 0, True), None).episodes

    def score(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[float | None]:
        env = self._env(prompts, None)
        scorer = cast(Scorer, self.spec.scorer)
        runtime = self.spec.policy.runtime

        def local_scores() -> list[float | None]:
            scorer.check_columns(prompts[0].columns)
            rows = runtime.local_share(range(len(env)), lambda _: 1)
            episodes = [env.with_completion(row, completions[row]) for row in rows]
            return [scores.score for scores in scorer.score(episodes)]

        with scorer.ready():
            return list(chain(*runtime.attempt(local_scores)))

    def _env(self, prompts: Sequence[Prompt], max_new_tokens: int | None) -> ConnectedEnv:
        """The environment is made inside an attempt, so that the run can be saved if a prompt is refused."""
        return self.spec.policy.runtime.attempt_locally(lambda: self.make_env(prompts, max_new_tokens))

    def _in_batches(
        self, spec: RolloutSpec, episodes: list[Episode], events: Callable[[], EventDispatcher], budget: int | None
    ) -> EvaluationBatch:
        result = EvaluationBatch([], [])
        for start in range(0, len(episodes), self.batch_size):
            rollout = RolloutRunner(spec, events()).run(episodes[start : start + self.batch_size], budget)
            result.episodes.extend(rollout.episodes)
            result.callback_outputs.extend(rollout.callback_outputs)
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        """Rank 0 names the method, and every rank runs it."""
        return getattr(self, method)(*arguments)
