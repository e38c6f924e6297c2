"""An iteration's experience: prompts → episodes → a batch with advantages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from rlhf.algorithms.advantages import rewards_to_go
from rlhf.algorithms.objective import Objective
from rlhf.batch import Batch, padded
from rlhf.config.tree import Config
from rlhf.data.prompts import prompt_order
from rlhf.env.text import TextEnv
from rlhf.episode import Episode, EpisodeId
from rlhf.models.critic import Moments, ValueHead
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.rewards.shaping import assign_rewards, by_group, is_flat
from rlhf.rollout.runner import Rollout
from rlhf.runtime import memory
from rlhf.utils.seeding import Stream, generator


def fresh_episodes(env: TextEnv, iteration: int, config: Config) -> list[Episode]:
    """The whole batch of an iteration (the first is 1). A group's episodes stand together."""
    groups = config.batch_size // cast(int, config.group_size)
    return _groups(env, prompt_order(len(env), (iteration - 1) * groups, groups, config.seed), iteration, 0, config)


def _groups(env: TextEnv, rows: Sequence[int], iteration: int, begun: int, config: Config) -> list[Episode]:
    """One for each row. `begun` is how many episodes the iteration has had."""
    size = cast(int, config.group_size)
    return [
        env.reset(rows[place // size], id=EpisodeId(Stream.TRAINING, iteration, number), group=number // size)
        for place, number in enumerate(range(begun, begun + size * len(rows)))
    ]


def collect(
    play: Callable[[list[Episode]], Rollout], env: TextEnv, iteration: int, config: Config
) -> tuple[Rollout, list[Episode]]:
    """Collective: all that was played, and the episodes to train on.

    Resampling is the dynamic sampling of Yu et al. 2025. Its prompts are drawn apart from the usual order, so that the
    position in the data still follows from the iteration.
    """
    played, wanted = play(fresh_episodes(env, iteration, config)), config.batch_size // cast(int, config.group_size)
    for round in range(config.resample_rounds):
        missing = wanted - sum(not is_flat(group) for group in by_group(assign_rewards(played.episodes, config)))
        if missing <= 0:
            break
        draws = generator(config.seed, Stream.RESAMPLING, iteration, round)
        rows = draws.choice(len(env), missing, replace=missing > len(env)).tolist()
        played += play(_groups(env, rows, iteration, len(played.episodes), config))
    groups = sorted(by_group(assign_rewards(played.episodes, config)), key=is_flat)[:wanted]
    return played, sorted(chain(*groups), key=lambda episode: episode.id)


def batch_of(
    kept: Sequence[Episode], played: Rollout, policy: TrainablePolicy, objective: Objective, kl_coef: float
) -> Batch:
    """Collective."""
    batch, head, runtime = objective.penalised(Batch.of(kept), kl_coef), policy.module.value_head, policy.runtime
    if head is not None:
        batch = _with_values(batch, kept, played, policy, head, objective.config.gamma)
    # The critic's statistics have changed by now, so only without one can the run still be saved as it was.
    on_each = runtime.attempt if head is None else runtime.gather

    def advantages() -> Batch | None:
        found = objective.with_advantages(batch)
        return found if runtime.is_main else None  # a user's algorithm may draw random numbers

    return cast(Batch, on_each(advantages)[0])


def _with_values(
    batch: Batch, episodes: Sequence[Episode], played: Rollout, policy: TrainablePolicy, head: ValueHead, gamma: float
) -> Batch:
    """`batch` holds `episodes`; each process values those that it played.

    The head's statistics take in this batch first, so that even the first values are on the rewards' scale.
    """
    runtime, rows = policy.runtime, {episode.id: row for row, episode in enumerate(episodes)}
    mine = [index for index, episode in enumerate(played.own) if episode.id in rows]
    my_rows = [rows[played.own[index].id] for index in mine]
    hidden_states: list[Tensor] = []

    def moments() -> list[tuple[Moments, Moments]]:
        if not mine:
            return []
        with memory.advice("reference"):
            hidden_states.extend(
                policy.critic_hidden_states([played.own[i] for i in mine], [played.hidden_states[i] for i in mine])
            )
        flat = torch.cat(hidden_states)
        returns = rewards_to_go(batch.rewards[my_rows], batch.mask[my_rows], gamma)[batch.mask[my_rows]]
        return [(Moments.of(flat), Moments.of(returns - head.start(flat).cpu()))]

    def values() -> list[tuple[int, list[float]]]:
        flat = head(torch.cat(hidden_states)).cpu() if hidden_states else torch.zeros(0)
        return [
            (row, own.tolist()) for row, own in zip(my_rows, flat.split(list(map(len, hidden_states))), strict=True)
        ]

    with memory.advice("reference"), policy.for_critic():
        feature_moments, return_moments = zip(*chain(*runtime.attempt(moments)), strict=True)
        head.hidden_states.add(feature_moments)
        head.returns.add(return_moments)
        return replace(batch, values=padded(own for _, own in sorted(chain(*runtime.gather(values)))))
