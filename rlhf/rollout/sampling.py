"""The turn loop: an episode goes to the engine, and each completion to the environment, until the episode has ended."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from rlhf.env.connected import Responder
from rlhf.episode import Episode
from rlhf.hooks.events import EventDispatcher
from rlhf.inference.engine import Completion, Request
from rlhf.rollout.coroutines import Coroutine, CoroutineRunner
from rlhf.rollout.spec import RolloutSpec
from rlhf.utils.seeding import Stream


@dataclass
class Sampled:
    """What the engine has said of an episode's actions, over all its turns."""

    log_probs: list[float] = field(default_factory=list)  # log μ
    versions: set[int] = field(default_factory=set)  # of the weights that sampled
    hidden_states: list[Tensor] = field(default_factory=list)  # pieces [actions, H]

    def add(self, completion: Completion, count: int) -> None:
        """The environment has taken the first `count` tokens of this completion."""
        self.log_probs += completion.log_probs[:count]
        self.versions |= {completion.first_version, completion.last_version}
        if completion.hidden_states is not None:
            self.hidden_states.append(completion.hidden_states[:count])


def sample_episodes(
    spec: RolloutSpec,
    episodes: Sequence[Episode],
    events: EventDispatcher,
    budget: int | None,
    on_end: Callable[[int], None],
) -> tuple[list[Sampled], float]:
    """Run the episodes to their end, and tell `on_end` the index of each that gets there.

    `budget` is the most actions that one may have. Also returns the seconds spent waiting for the environment.
    """
    env = spec.env
    # With one turn, only a reward that starts early gains from an episode that goes ahead of the others.
    has_early_rewards = spec.scorer is not None and any(reward.in_background for reward in spec.scorer.rewards)
    lockstep = env.needs_lockstep or not (env.makes_calls or has_early_rewards)
    runner = CoroutineRunner(spec.engine, spec.policy.model, env.concurrency, lockstep)
    with episode_coroutines(spec, episodes, events, budget) as coroutines:
        return runner.run(coroutines, on_end), runner.waited


@contextmanager
def episode_coroutines(
    spec: RolloutSpec, episodes: Sequence[Episode], events: EventDispatcher, budget: int | None, first_id: int = 0
) -> Iterator[list[Coroutine]]:
    """One for each episode, which returns its `Sampled`. A request's id is `first_id` plus its episode's number."""
    env = spec.env

    def play(episode: Episode, responder: Responder) -> Coroutine:
        record = Sampled()
        yield from responder.begin(episode)
        yield None
        events.fire_in_any_order("on_episode_start", episode)
        while episode.ending is None:
            remaining = budget - sum(episode.turn_lengths) if budget else env.max_new_tokens
            yield from _sample_turn(spec, episode, min(env.max_new_tokens, remaining), record, first_id)
            yield from responder.respond(episode)
            yield None
            events.fire_in_any_order("on_episode_step", episode)
        return record

    with env.running(episodes, spec.seed, budget) as responder:
        yield [play(episode, responder) for episode in episodes]
    events.settle()


def _sample_turn(spec: RolloutSpec, episode: Episode, max_tokens: int, record: Sampled, first_id: int) -> Coroutine:
    """The environment decides where a turn ends. An engine that reads a stop string otherwise costs only time."""
    env = spec.env
    limit = len(episode.tokens) + max_tokens
    while episode.ending is None and (length := len(episode.tokens)) < limit:
        completion: Completion = yield Request(
            first_id + episode.id.number,
            list(episode.tokens),
            limit - length,
            spec.temperature or 0,
            (spec.seed, *map(int, episode.id), length),
            frozenset(env.stop_ids),
            env.stop_strings,
            may_continue=env.max_turns > 1,
            group=first_id + episode.group if episode.id.stream == Stream.TRAINING else episode.prompt_index,
            cut=spec.cut,
        )
        env.step(episode, completion.tokens[: limit - length])
        record.add(completion, len(episode.tokens) - length)
