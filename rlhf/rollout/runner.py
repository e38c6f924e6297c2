"""The one turn loop. Training, evaluation, `generate` and `check` all call it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor

from rlhf.env.connected import ConnectedEnv, shape_reward
from rlhf.env.span_credit import credit_spans
from rlhf.episode import Episode
from rlhf.hooks.events import CallbackOutput, RunContext, heard, tell
from rlhf.hooks.interfaces import Connector, overrides
from rlhf.inference.multi_turn_cache import KVCache
from rlhf.inference.sampler import Turn
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.models.policy import Policy
from rlhf.rewards.conventions import TrainerState
from rlhf.rewards.scorer import Scorer
from rlhf.runtime import memory
from rlhf.utils.isolation import isolated
from rlhf.utils.seeding import Stream, generator


@dataclass(frozen=True)
class RolloutSpec:
    """Who plays what, and how it is scored."""

    env: ConnectedEnv
    actor: Policy
    seed: int
    temperature: float | None  # None is greedy, and is measured at 1
    scorer: Scorer | None = None  # without one, episodes are only sampled
    judges: Scorer | None = None
    with_reference: bool = True


@dataclass(frozen=True)
class Rollout:
    episodes: list[Episode]  # of all processes, finished
    own: Sequence[Episode]  # those that this process played
    hidden_states: list[Tensor]  # for each of its own, [A, H]: the policy's state at each action
    heard: list[CallbackOutput]  # from each process's callbacks

    def __add__(self, later: "Rollout") -> "Rollout":
        return Rollout(
            *([*mine, *theirs] for mine, theirs in zip(vars(self).values(), vars(later).values(), strict=True))
        )


def rollout(
    game: RolloutSpec, episodes: Sequence[Episode], run: RunContext, stopwatch: Stopwatch, budget: int | None = None
) -> Rollout:
    """Collective: play fresh episodes to their end, score them, and compare them with the reference.

    Every process gives the same episodes. One that has not ended within `budget` tokens is cut, and is not scored.
    """
    env, actor, runtime = game.env, game.actor, game.actor.runtime
    actor.model.eval()  # the user holds it too, as in the body of a loop over a Trainer
    own = runtime.share(episodes, lambda episode: len(episode.tokens) + env.max_new_tokens, attrgetter("group"))
    hidden_states: list[Tensor] = []
    distributions: list[list[Tensor]] = []

    @contextmanager
    def stage(name: str, weights: AbstractContextManager[None]) -> Iterator[Callable[[Callable[[], None]], object]]:
        """Only one stage's weights need to be whole, or on the device, at a time."""
        with stopwatch.time(name), memory.advice(name), weights:
            yield lambda work: runtime.attempt(memory.advice(name)(isolated(actor.model)(work)))

    def play() -> None:
        for turn in _play(game, own, run, budget):
            hidden_states.append(torch.cat(turn.hidden_states) if turn.hidden_states else torch.zeros(0))
            distributions.append(turn.distributions)

    def compare() -> None:
        actor.compare_with_reference(own, hidden_states, game.temperature or 1, game.with_reference, distributions)
        distributions.clear()

    def score(scorer: Scorer, whole: Sequence[Episode], state: TrainerState) -> None:
        scorer.score(whole, state)
        for episode in whole:
            credit_spans(env, episode)

    @isolated(actor.model)
    def shape(connector: Connector, batch: Sequence[Episode] | None) -> None:
        if batch is not None:
            connector.update(batch)
        for episode in own:
            shape_reward(connector, episode)

    @isolated(actor.model)
    def end() -> tuple[Sequence[Episode], CallbackOutput]:
        for episode in own:
            tell(run, "on_episode_end", episode)
        return own, heard(run)

    with stage("sample", actor.for_inference()) as attempt:
        attempt(play)
    if game.scorer:
        whole = [episode for episode in own if episode.ending != "budget"]
        state = TrainerState(max(run.iteration - (not run.evaluating), 0), getattr(run.config, "iterations", 0))
        with stage("reward", game.scorer.ready()) as attempt:
            attempt(partial(score, game.scorer, whole, state))
        if game.judges:
            with stage("reward", game.judges.ready()) as attempt:
                attempt(partial(game.judges.judge, whole, state))
        with stage("reference", actor.comparing(game.with_reference)) as attempt:
            attempt(compare)
        for connector in env.connectors:
            learns = overrides(connector, "update") and not run.evaluating
            runtime.attempt(partial(shape, connector, list(chain(*runtime.attempt(lambda: own))) if learns else None))
    shares, answers = zip(*runtime.attempt(end), strict=True)
    return Rollout(list(chain(*shares)), own, hidden_states, list(answers))


def _play(game: RolloutSpec, episodes: Sequence[Episode], run: RunContext, budget: int | None) -> list[Turn]:
    """For each episode, the features and any distributions of all its turns."""
    env, temperature = game.env, game.temperature
    whole = {episode.id.number: Turn() for episode in episodes}
    kv_caches = {episode.id.number: KVCache() for episode in episodes}
    with ExitStack() as stack:
        # Connectors, callbacks and environments run between the turns, inside the sampler's own modes.
        with isolated(game.actor.model):
            answer = stack.enter_context(env.playing(episodes, game.seed, budget))
            for episode in episodes:
                tell(run, "on_episode_start", episode)
        while live := [episode for episode in episodes if episode.ending is None]:
            generators = [generator(game.seed, Stream(e.id.stream), *e.id[1:], len(e.tokens)) for e in live]
            kv_caches = {episode.id.number: kv_caches[episode.id.number] for episode in live}
            left = budget - max(sum(episode.turn_lengths) for episode in live) if budget else env.max_new_tokens
            turns = game.actor.sampler.sample(
                [episode.tokens for episode in live],
                generators if temperature else None,
                env.ending,
                min(left, env.max_new_tokens),
                temperature or 1,
                list(kv_caches.values()) if env.max_turns > 1 else None,
                keeps_distributions=game.scorer is not None and env.max_turns == 1,
            )
            for episode, turn in zip(live, turns, strict=True):
                env.step(episode, turn.tokens)
                episode.log_probs += turn.log_probs
                whole[episode.id.number].hidden_states += turn.hidden_states
                whole[episode.id.number].distributions += turn.distributions
            with isolated(game.actor.model):
                answer(live)
                for episode in live:
                    tell(run, "on_episode_step", episode)
    return list(whole.values())
