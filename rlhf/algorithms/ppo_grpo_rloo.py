"""PPO, GRPO and RLOO are the algorithms that come with the library."""

from torch import Tensor

from rlhf.algorithms.advantages import gae, group_sums, leave_one_out, mean_of_the_others, on_last_action, rewards_to_go
from rlhf.algorithms.algorithm import Algorithm
from rlhf.algorithms.statistics import divided_by_spread
from rlhf.batch import Batch


class PPO(Algorithm):
    """Schulman et al. 2017."""

    needs_critic = True
    whiten_advantages = True

    def advantages(self, batch: Batch) -> Tensor:
        gamma = self.config.gamma
        # The other episodes of a group show how far the critic misjudges their prompt, so that is subtracted.
        value_errors = rewards_to_go(batch.rewards, batch.mask, gamma)[:, 0] - batch.values[:, 0]
        baseline = on_last_action(mean_of_the_others(value_errors, batch.groups), batch.mask)
        return gae(batch.rewards - baseline, batch.values, batch.mask, gamma, self.config.lam)


class GRPO(Algorithm):
    """Shao et al. 2024, with the mean over all tokens of Yu et al. 2025."""

    group_size = 8
    kl_placement = "loss"

    def advantages(self, batch: Batch) -> Tensor:
        rewards = batch.episode_rewards.double()
        scale = self.config.scale_rewards
        totals, sizes = group_sums(rewards, batch.groups)
        centred = rewards - totals / sizes
        if scale == "none":
            return centred
        return divided_by_spread(centred, rewards, batch.groups if scale == "group" else None)


class RLOO(Algorithm):
    """Ahmadian et al. 2024. A whole episode is one action."""

    group_size = 4
    loss_aggregation = "sequence_sum"
    importance_sampling_level = "product"

    def advantages(self, batch: Batch) -> Tensor:
        return leave_one_out(batch.episode_rewards.double(), batch.groups)
