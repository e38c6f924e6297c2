"""The turn loop: an episode goes to the engine, and each completion to the environment, until the episode has ended."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rlhf.env.connected import Responder
from rlhf.episode import Episode
from rlhf.hooks.events import EventDispatcher
from rlhf.inference.engine import Completion, Request
from rlhf.rollout.coroutines import Coroutine, CoroutineRunner, malformed
from rlhf.rollout.spec import RolloutSpec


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
    sampled = [Sampled() for _ in episodes]

    def play(episode: Episode, record: Sampled, responder: Responder) -> Coroutine:
        yield from responder.begin(episode)
        yield None
        events.fire_in_any_order("on_episode_start", episode)
        while episode.ending is None:
            remaining = budget - sum(episode.turn_lengths) if budget else env.max_new_tokens
            yield from _sample_turn(spec, episode, min(env.max_new_tokens, remaining), record)
            yield from responder.respond(episode)
            yield None
            events.fire_in_any_order("on_episode_step", episode)

    def end(index: int) -> None:
        if env.max_turns > 1:
            spec.engine.abort(episodes[index].id.number)  # there is no next turn to keep its KV cache for
        on_end(index)

    with env.running(episodes, spec.seed, budget) as responder:
        runner.run([play(*pair, responder) for pair in zip(episodes, sampled, strict=True)], end)
    events.settle()
    return sampled, runner.waited


def _sample_turn(spec: RolloutSpec, episode: Episode, max_tokens: int, record: Sampled) -> Coroutine:
    """The environment decides where a turn ends. An engine that reads a stop string otherwise costs only time."""
    env = spec.env
    limit = len(episode.tokens) + max_tokens
    while episode.ending is None and (length := len(episode.tokens)) < limit:
        completion: Completion = yield Request(
            episode.id.number,
            list(episode.tokens),
            limit - length,
            spec.temperature or 0,
            (spec.seed, *map(int, episode.id), length),
            frozenset(env.stop_ids),
            env.stop_strings,
            may_continue=env.max_turns > 1,
        )
        log_probs = completion.log_probs
        has_log_probs = 0 < len(completion.tokens) == len(log_probs) and math.isfinite(sum(log_probs))
        # Our own engine's log-probs are NaN only if the weights are, and the learner reports that.
        if not has_log_probs and completion.hidden_states is None:
            raise malformed(completion)
        env.step(episode, completion.tokens[: limit - length])
        record.add(completion, len(episode.tokens) - length)
