"""Everything that is trained is one module, so that FSDP2 sees every use of a weight."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlhf.batch import Batch, TaughtBatch
from rlhf.config.model import PolicySettings
from rlhf.models.critic import ValueHead
from rlhf.models.log_probs import action_log_probs
from rlhf.models.network import Backbone, Network
from rlhf.utils.row_splitting import MicroBatches, split_at_length


class Predictions(NamedTuple):
    """Each field but the last is [B, A]. All are zero at padding."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor
    router_losses: Tensor
    top_log_probs: Tensor | None = None  # [B, A, K], of a teacher's likeliest tokens


class ActorCritic(nn.Module):
    def __init__(
        self, actor: Network, critic: Backbone | None, value_head: ValueHead | None, settings: PolicySettings
    ) -> None:
        super().__init__()
        self.actor = actor
        self.critic = critic
        self.value_head = value_head
        self.settings = settings

    def forward(self, batch: Batch | None, train_actor: bool = True, with_entropy: bool = False) -> Predictions | None:
        """A call without a batch only tells FSDP2 which module is the root."""
        if batch is None:
            return None
        settings = self.settings
        with torch.set_grad_enabled(train_actor and torch.is_grad_enabled()):
            states, router_losses = self.actor.hidden_states_and_router_losses(batch, settings.gradient_checkpointing)
            tokens = batch.actions
            if isinstance(batch, TaughtBatch):
                tokens = torch.cat([tokens[:, None], batch.top_tokens[batch.mask]], dim=1)
            log_probs, entropies = action_log_probs(self.actor, states, tokens, settings.temperature, with_entropy)
            top_log_probs = None
            if isinstance(batch, TaughtBatch):
                log_probs, top_log_probs = log_probs[:, 0], batch.scatter(log_probs[:, 1:])
        if self.value_head is None:
            values = torch.zeros_like(log_probs)
        elif self.critic is None:
            # The same hidden states, but only `vf_coef` of the value loss's gradient reaches the policy through them.
            values = self.value_head(states.detach() + settings.critic.vf_coef * (states - states.detach()))
        else:
            values = self.value_head(self.critic.action_hidden_states(batch, settings.gradient_checkpointing))
        per_action = map(batch.scatter, (log_probs, entropies, values, router_losses))
        return Predictions(*per_action)._replace(top_log_probs=top_log_probs)

    def micro_batches(self, batch: Batch, budget: int, rows: list[int]) -> MicroBatches:
        """Micro-batches that suit both the actor and the critic. They are packed only if both can pack."""
        planner = self.critic if self.critic and not self.critic.packs else self.actor
        lengths = batch.lengths.tolist()
        sides = [rows]
        for backbone in filter(None, [self.actor, self.critic]):  # each may have a LongRoPE switch of its own
            sides = [part for side in sides for part in split_at_length(lengths, side, backbone.longrope_switch)]
        return [micro_batch for side in sides for micro_batch in planner.micro_batches(batch, budget, side)]
