"""Episodes' rewards → a reward for each action."""

from collections.abc import Sequence

from rlhf.episode import Episode
from rlhf.rewards.settings import RewardSettings


def assign_rewards(episodes: Sequence[Episode], settings: RewardSettings) -> list[Episode]:
    """Put each reward on its episode's last action, and return the episodes to train on. Give it the whole batch.

    An invalid episode gets the lowest reward that a valid one got. If it were left out, breaking the grader would be
    a free way out of a bad score, and the policy would learn to.
    """
    floor = min((episode.reward for episode in episodes if episode.reward is not None), default=None)
    kept = []
    for episode in episodes:
        if (reward := episode.reward) is None:
            blameless = episode.failure is not None and episode.failure.blameless
            mode = settings.on_invalid_reward
            if floor is None or mode == "exclude" or (mode == "auto" and blameless):
                continue
            reward = floor
        episode.rewards = [0.0] * (sum(episode.is_action) - 1) + [reward]
        kept.append(episode)
    return kept
