"""Episodes' rewards → a reward for each action."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

from rlhf.config.rewards import RewardSettings
from rlhf.episode import Episode


def assign_rewards(episodes: Sequence[Episode], settings: RewardSettings) -> list[Episode]:
    """Fill in `rewards`, and return the episodes to train on. Give it the whole batch.

    An invalid episode gets the lowest reward that a valid one got. If it were left out, breaking the grader would be
    a free way out of a bad score, and the policy would learn to.
    """
    floor = min((episode.reward for episode in episodes if episode.reward is not None), default=None)
    kept = []
    for episode in episodes:
        if (reward := episode.reward) is None:
            blameless = episode.failure is not None and episode.failure.blameless
            mode = settings.on_invalid_reward
            if floor is None or mode == "exclude" or (mode == "auto" and blameless) or not any(episode.is_action):
                continue
            reward = floor
        # The last action gets the rest, so the sum is the episode's reward whatever has been done to that.
        earlier = [episode.credits.get(action, 0.0) for action in range(sum(episode.is_action) - 1)]
        episode.rewards = [*earlier, reward - math.fsum(earlier)]
        kept.append(episode)
    return kept


def by_group(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """A group's episodes must stand together."""
    return [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]


def is_flat(group: Sequence[Episode]) -> bool:
    """Whether its episodes were all paid the same, so that none can be preferred."""
    first, *others = (math.fsum(episode.rewards) for episode in group)
    return all(math.isclose(first, other, abs_tol=1e-12) for other in others)
