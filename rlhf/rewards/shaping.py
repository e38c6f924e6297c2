"""This turns each episode's reward into a reward for each of its actions."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import pstdev
from typing import NamedTuple

from rlhf.config.rewards import RewardSettings
from rlhf.episode import Episode


class RewardedEpisode(NamedTuple):
    """An episode that is fit to train on."""

    episode: Episode
    rewards: list[float]  # one for each action, before the KL penalty


def assign_rewards(episodes: Sequence[Episode], settings: RewardSettings) -> list[RewardedEpisode]:
    """Returns the episodes of a whole batch that can be trained on, each with its actions' rewards.

    An invalid episode gets the lowest reward that a valid one got. If it were left out, breaking the grader would be
    a free way out of a bad score, and the policy would learn to.
    """
    paid = [episode.reward for episode in episodes]
    if settings.missing_eos_penalty == "auto":
        paid = _less_penalty_for_cut_off(episodes)
    floor = min((reward for reward in paid if reward is not None), default=None)
    mode = settings.on_invalid_reward
    rewarded = []
    for episode, reward in zip(episodes, paid, strict=True):
        if reward is None:
            blameless = episode.failure is not None and episode.failure.blameless
            if floor is None or mode == "exclude" or (mode == "auto" and blameless) or not any(episode.is_action):
                continue
            reward = floor
        # The last action gets the rest, so the sum is the episode's reward whatever has been done to that.
        earlier = [episode.scores.credits.get(action, 0.0) for action in range(sum(episode.is_action) - 1)]
        rewarded.append(RewardedEpisode(episode, [*earlier, reward - math.fsum(earlier)]))
    return rewarded


def _less_penalty_for_cut_off(episodes: Sequence[Episode]) -> list[float | None]:
    """A reward model learned from whole answers, and pays a cut-off one as if it had gone on, or more.

    So that loses a standard deviation of the batch's rewards, which suits any scale, and keeps the order among the
    cut-off ones. docs/results.md has the measurement.
    """
    spread = pstdev([episode.reward for episode in episodes if episode.reward is not None] or [0])
    return [e.reward if e.reward is None or e.ending != "length" else e.reward - spread for e in episodes]


def by_group(rewarded: Iterable[RewardedEpisode]) -> list[list[RewardedEpisode]]:
    """Split the episodes into their groups. A group's episodes must stand together."""
    return [list(group) for _, group in groupby(rewarded, lambda item: item.episode.group)]


def is_flat(group: Sequence[RewardedEpisode]) -> bool:
    """Whether its episodes were all paid the same, so that none can be preferred."""
    first, *others = (math.fsum(item.rewards) for item in group)
    return all(math.isclose(first, other, abs_tol=1e-12) for other in others)
