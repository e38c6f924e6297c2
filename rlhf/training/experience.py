"""An iteration's experience: prompts → episodes → a batch with values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from rlhf.algorithms.advantages import rewards_to_go
from rlhf.batch import Batch, padded
from rlhf.data.prompts import prompt_order
from rlhf.env.text import TextEnv
from rlhf.episode import Episode, EpisodeId
from rlhf.policy.critic import Moments
from rlhf.policy.policy import Policy
from rlhf.rollout import Rollout
from rlhf.runtime import memory
from rlhf.seeding import Stream
from rlhf.training.settings import LearnerSettings


def fresh_episodes(env: TextEnv, iteration: int, settings: LearnerSettings) -> list[Episode]:
    """The whole batch of an iteration (the first is 1). A group's episodes stand together."""
    groups = settings.batch_size // settings.group_size
    rows = prompt_order(len(env), (iteration - 1) * groups, groups, settings.seed)
    members = [group for group in range(groups) for _ in range(settings.group_size)]
    return [
        env.reset(rows[group], id=EpisodeId(Stream.TRAINING, iteration, number), group=group)
        for number, group in enumerate(members)
    ]


def with_values(batch: Batch, episodes: Sequence[Episode], played: Rollout, policy: Policy, gamma: float) -> Batch:
    """Collective. `batch` holds `episodes`; each process values those that it played.

    The head's statistics take in this batch first, so that even the first values are on the rewards' scale.
    """
    head, runtime = policy.module.value_head, policy.runtime
    rows = {episode.id: row for row, episode in enumerate(episodes)}
    mine = [index for index, episode in enumerate(played.own) if episode.id in rows]
    my_rows = [rows[played.own[index].id] for index in mine]
    features: list[Tensor] = []

    def moments() -> list[tuple[Moments, Moments]]:
        if not mine:
            return []
        with memory.advice("reference"):
            features.extend(policy.critic_features([played.own[i] for i in mine], [played.features[i] for i in mine]))
        flat = torch.cat(features)
        returns = rewards_to_go(batch.rewards[my_rows], batch.mask[my_rows], gamma)[batch.mask[my_rows]]
        return [(Moments.of(flat), Moments.of(returns - head.start(flat).cpu()))]

    def values() -> list[list[float]]:
        flat = head(torch.cat(features)).cpu() if features else torch.zeros(0)
        return [row.tolist() for row in flat.split([len(row) for row in features])]

    with memory.advice("reference"), policy.valuing():
        feature_moments, return_moments = zip(*chain(*runtime.attempt(moments)), strict=True)
        head.features.add(feature_moments)
        head.returns.add(return_moments)
        return replace(batch, values=padded(chain(*runtime.gather(values))))
