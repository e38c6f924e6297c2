"""The turn loop: episodes go to the engine, and its completions to the environment, until every episode has ended."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch import Tensor

from rlhf.episode import Episode
from rlhf.errors import UsageError
from rlhf.hooks.events import EventDispatcher
from rlhf.inference.engine import Completion, Request
from rlhf.rollout.spec import RolloutSpec
from rlhf.utils.isolation import isolated


@dataclass
class Sampled:
    """What the engine has said of an episode's actions, over all its turns."""

    log_probs: list[float] = field(default_factory=list)  # log μ
    versions: set[int] = field(default_factory=set)  # of the weights that sampled
    hidden_states: list[Tensor] = field(default_factory=list)  # pieces [actions, H]
    distributions: list[Tensor] = field(default_factory=list)

    def add(self, completion: Completion, count: int) -> None:
        """The environment has taken the first `count` tokens of this completion."""
        self.log_probs += completion.log_probs[:count]
        self.versions |= {completion.first_version, completion.last_version}
        self.distributions += completion.distributions[:count]
        if completion.hidden_states is not None:
            self.hidden_states.append(completion.hidden_states[:count])


def sample_episodes(
    spec: RolloutSpec, episodes: Sequence[Episode], events: EventDispatcher, budget: int | None
) -> list[Sampled]:
    """Run the episodes to their end, a turn of all at a time. `budget` is the most actions that one may have."""
    env = spec.env
    sampled = {episode.id.number: Sampled() for episode in episodes}
    with ExitStack() as stack:
        # Connectors, callbacks and environments run between the turns, and must leave torch's modes as they are.
        with isolated(spec.policy.model):
            respond = stack.enter_context(env.running(episodes, spec.seed, budget))
            for episode in episodes:
                events.fire("on_episode_start", episode)
        while live := [episode for episode in episodes if episode.ending is None]:
            max_tokens = env.max_new_tokens
            if budget:
                max_tokens = min(max_tokens, budget - max(sum(episode.turn_lengths) for episode in live))
            _sample_turn(spec, live, max_tokens, sampled)
            with isolated(spec.policy.model):
                respond(live)
                for episode in live:
                    events.fire("on_episode_step", episode)
    return list(sampled.values())


def _sample_turn(spec: RolloutSpec, episodes: list[Episode], max_tokens: int, sampled: dict[int, Sampled]) -> None:
    """The environment decides where a turn ends. An engine that reads a stop string otherwise costs only time."""
    env = spec.env
    unfinished = {episode.id.number: episode for episode in episodes}
    limits = {episode.id.number: len(episode.tokens) + max_tokens for episode in episodes}

    def submit(episode: Episode) -> None:
        request = Request(
            episode.id.number,
            list(episode.tokens),
            limits[episode.id.number] - len(episode.tokens),
            spec.temperature or 0,
            (spec.seed, *map(int, episode.id), len(episode.tokens)),
            frozenset(env.stop_ids),
            env.stop_strings,
            may_continue=env.max_turns > 1,
            wants_distributions=spec.scorer is not None and env.max_turns == 1,
        )
        spec.engine.submit(request)

    try:
        for episode in episodes:
            submit(episode)
        while unfinished:
            for completion in spec.engine.step():
                _refuse_malformed(completion, unfinished)
                episode = unfinished[completion.id]
                length = len(episode.tokens)
                env.step(episode, completion.tokens[: limits[completion.id] - length])
                sampled[completion.id].add(completion, len(episode.tokens) - length)
                if episode.ending is None and len(episode.tokens) < limits[completion.id]:
                    submit(episode)
                else:
                    del unfinished[completion.id]
    finally:
        for id in unfinished:
            spec.engine.abort(id)


def _refuse_malformed(completion: Completion, unfinished: dict[int, Episode]) -> None:
    has_log_probs = 0 < len(completion.tokens) == len(completion.log_probs) and math.isfinite(sum(completion.log_probs))
    # Our own engine's log-probs are NaN only if the weights are, and the learner reports that.
    if completion.id not in unfinished or not (has_log_probs or completion.hidden_states is not None):
        raise UsageError(
            f"The engine returned {completion!r:.200}. A completion needs the id of an unfinished request, at least "
            "one token, and a finite log-prob for each. Test the engine with rlhf.check_engine."
        )
