"""The one turn loop. Training and evaluation both call it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.env.text import TextEnv
from rlhf.episode import Episode
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.policy.policy import Policy
from rlhf.rewards.scorer import Scorer
from rlhf.seeding import Stream, generator


@dataclass(frozen=True)
class Rollout:
    """One process's finished episodes."""

    episodes: Sequence[Episode]
    features: list[Tensor]  # for each episode, [A, H]: the policy's state at each action


def rollout(
    episodes: Sequence[Episode],
    env: TextEnv,
    policy: Policy,
    scorer: Scorer,
    seed: int,
    temperature: float | None,
    stopwatch: Stopwatch,
) -> Rollout:
    """Play fresh episodes to their end, score them, and compare them with the reference.

    Call it inside `policy.acting()`. It has no collective. A temperature of None is greedy, and is measured at 1.
    """
    if not episodes:
        return Rollout([], [])
    features: dict[int, list[Tensor]] = {episode.id.number: [] for episode in episodes}
    with stopwatch.time("sample"):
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
    joined = [torch.cat(pieces) for pieces in features.values()]
    # A user's reward may run a model of its own, which must not inherit our precision.
    with stopwatch.time("reward"), torch.autocast(policy.runtime.device.type, enabled=False):
        scorer.score(env.prompts, episodes)
    with stopwatch.time("reference"):
        policy.compare_with_reference(episodes, joined, temperature or 1)
    return Rollout(episodes, joined)
