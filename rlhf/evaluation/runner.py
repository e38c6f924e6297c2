"""What an evaluation asks of a model. It is the same in the training processes and in a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlhf.env.connected import ConnectedEnv
from rlhf.episode import ENVIRONMENT, Episode, EpisodeId, Prompt
from rlhf.evaluation.trials import Names
from rlhf.hooks.events import Audience, CallbackOutput, RunContext
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.rewards.scorer import Scorer
from rlhf.rollout.runner import RolloutSpec, rollout
from rlhf.utils.seeding import Stream


class EvaluationBatch(NamedTuple):
    episodes: list[Episode]
    heard: list[CallbackOutput]


@dataclass(frozen=True)
class EvaluationRunner:
    """Each method is collective. Every evaluation draws the same random numbers, so a change is the policy's."""

    games: Mapping[str, RolloutSpec]  # by the held-out set's name, which is empty for a lone set
    make_env: Callable[[Sequence[Prompt], int | None], ConnectedEnv]  # for other prompts, and their max_new_tokens
    audience: Audience
    batch_size: int  # so that it takes no more memory than training does

    @property
    def game(self) -> RolloutSpec:
        return next(iter(self.games.values()))

    @property
    def names(self) -> Names:
        rewards, judges = (scorer.names if scorer else [] for scorer in (self.game.scorer, self.game.judges))
        weights = [reward.entry.weight for reward in self.game.scorer.rewards] if self.game.scorer else []
        if self.game.env.has_environment:
            return Names([*rewards, ENVIRONMENT], judges, [*weights, 1.0])
        return Names(rewards, judges, weights)

    def play(self, iteration: int, name: str, numbers: Sequence[int], budget: int | None) -> EvaluationBatch:
        """Episode n of a set of P prompts is of the row n mod P."""
        game, place = self.games[name], list(self.games).index(name)
        fresh = [game.env.reset(n % len(game.env), id=EpisodeId(Stream.EVALUATION, place, n)) for n in numbers]
        return self._in_batches(game, fresh, lambda: RunContext(self.audience, iteration, True, name), budget)

    def generate(
        self, prompts: Sequence[Prompt], first: EpisodeId, temperature: float | None, max_new_tokens: int | None
    ) -> list[Episode]:
        """They go through the connectors, but no callback hears of them, and nothing scores them."""
        env = self._env(prompts, max_new_tokens)
        fresh = [env.reset(row, id=first._replace(number=first.number + row)) for row in range(len(env))]
        game = replace(self.game, env=env, temperature=temperature, scorer=None)
        return self._in_batches(game, fresh, lambda: RunContext(Audience(), 0, True), None).episodes

    def score(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[float | None]:
        env, scorer, runtime = self._env(prompts, None), self.game.scorer, self.game.actor.runtime
        assert isinstance(scorer, Scorer)

        def own_scores() -> list[float | None]:
            scorer.check_columns(prompts[0].columns)
            episodes = [env.reset(row) for row in runtime.share(range(len(env)), lambda _: 1)]
            for episode in episodes:
                env.open(episode)
                episode.completion = completions[episode.prompt_index]
                ids = env.tokenizer.encode(episode.completion, add_special_tokens=False)
                episode.tokens, episode.is_action = episode.tokens + ids, episode.is_action + [True] * len(ids)
            scorer.score(episodes)
            return [episode.score for episode in episodes]

        with scorer.ready():
            return [score for share in runtime.attempt(own_scores) for score in share]

    def _env(self, prompts: Sequence[Prompt], max_new_tokens: int | None) -> ConnectedEnv:
        made: list[ConnectedEnv] = []  # in an attempt, so that the run can be saved if a prompt is refused
        self.game.actor.runtime.attempt(lambda: made.append(self.make_env(prompts, max_new_tokens)))
        return made[0]

    def _in_batches(
        self, game: RolloutSpec, fresh: list[Episode], run: Callable[[], RunContext], budget: int | None
    ) -> EvaluationBatch:
        played = EvaluationBatch([], [])
        for start in range(0, len(fresh), self.batch_size):
            batch = rollout(game, fresh[start : start + self.batch_size], run(), Stopwatch(), budget)
            played.episodes.extend(batch.episodes)
            played.heard.extend(batch.heard)
        return played

    def do(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)
