"""On-policy distillation (Agarwal et al. 2024): the student imitates the teacher on its own samples."""

import torch
from torch import Tensor

from rlhf.algorithms.advantages import leave_one_out
from rlhf.algorithms.algorithm import Algorithm
from rlhf.algorithms.kl import estimated_kl
from rlhf.algorithms.losses import log_ratio
from rlhf.batch import Batch, TaughtBatch


class Distill(Algorithm):
    """The teacher is the reference, and `teacher_loss` the KL term. This class adds only the reward's part, if any."""

    needs_reference = True
    kl_placement = "loss"

    def advantages(self, batch: Batch) -> Tensor:
        rewards = batch.episode_rewards.double()
        if not self.config.has_reward:
            return torch.zeros_like(rewards)
        return leave_one_out(rewards, batch.groups if self.config.group_size > 1 else torch.zeros_like(batch.groups))


def teacher_loss(log_probs: Tensor, top_log_probs: Tensor, batch: TaughtBatch) -> Tensor:
    """The student's log-probs of the actions [B, A] and of the teacher's likeliest tokens [B, A, K] → [B, A].

    On those K tokens it is the mean of the KL in both directions, exactly. The reverse KL alone has almost no gradient
    for a token that the student never samples, so a base model would not learn to end its turn. On all other tokens
    it is half the reverse KL, estimated from the action. Its only minimum is at the teacher.
    """
    teacher = batch.top_log_probs
    on_top = ((top_log_probs.exp() - teacher.exp()) * (top_log_probs - teacher)).sum(-1)
    is_elsewhere = (batch.top_tokens != batch.tokens.gather(1, batch.positions)[..., None]).all(-1)
    elsewhere = log_ratio(log_probs, batch.log_probs).exp() * estimated_kl(log_probs, batch.reference_log_probs)
    return (on_top + torch.where(is_elsewhere, elsewhere, 0)) / 2
