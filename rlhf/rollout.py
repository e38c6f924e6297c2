"""The one turn loop. Training, evaluation and `check` all call it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from rlhf.env.text import TextEnv
from rlhf.episode import Episode
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.policy.policy import Policy
from rlhf.rewards.scorer import Scorer
from rlhf.runtime import memory
from rlhf.seeding import Stream, generator

Item = TypeVar("Item")


@dataclass(frozen=True)
class Rollout:
    episodes: list[Episode]  # of all processes, finished
    own: Sequence[Episode]  # those that this process played
    features: list[Tensor]  # for each of its own, [A, H]: the policy's state at each action


def rollout(
    episodes: Sequence[Episode],
    env: TextEnv,
    policy: Policy,
    scorer: Scorer,
    seed: int,
    temperature: float | None,
    stopwatch: Stopwatch,
) -> Rollout:
    """Collective: play fresh episodes to their end, score them, and compare them with the reference.

    Every process gives the same episodes. A temperature of None is greedy, and is measured at 1.
    """
    runtime = policy.runtime
    own = runtime.share(episodes, cost=lambda episode: len(episode.tokens) + env.max_new_tokens)
    features: list[Tensor] = []

    def stage(name: str, weights: AbstractContextManager[None], work: Callable[[], Item]) -> list[Item]:
        """Only one stage's weights need to be whole, or on the device, at a time."""

        def advised() -> Item:
            with memory.advice(name):
                return work()

        with stopwatch.time(name), memory.advice(name), weights:
            return runtime.attempt(advised)

    def compare() -> Sequence[Episode]:
        policy.compare_with_reference(own, features, temperature or 1)
        return own

    stage("sample", policy.acting(), lambda: features.extend(_play(own, env, policy, seed, temperature)))
    stage("reward", scorer.ready(), lambda: scorer.score(env.prompts, own) if own else None)
    shares = stage("reference", policy.comparing(), compare)
    return Rollout([episode for share in shares for episode in share], own, features)


def _play(
    episodes: Sequence[Episode], env: TextEnv, policy: Policy, seed: int, temperature: float | None
) -> list[Tensor]:
    features: dict[int, list[Tensor]] = {episode.id.number: [] for episode in episodes}
    while live := [episode for episode in episodes if episode.ending is None]:
        generators = [generator(seed, Stream(e.id.stream), *e.id[1:], len(e.tokens)) for e in live]
        contexts = [episode.tokens for episode in live]
        turns = policy.sampler.sample(
            contexts, generators if temperature else None, env.ending, env.max_new_tokens, temperature or 1
        )
        for episode, turn in zip(live, turns, strict=True):
            env.step(episode, turn.tokens)
            episode.log_probs += turn.log_probs
            features[episode.id.number] += turn.features
    return [torch.cat(pieces) for pieces in features.values()]
