"""Everything that is trained, as one module, so that sharding sees every use of a weight."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlhf.batch import Batch, split_at_length
from rlhf.config.model import PolicySettings
from rlhf.models.critic import ValueHead
from rlhf.models.log_probs import action_log_probs
from rlhf.models.network import Backbone, Network


class Predictions(NamedTuple):
    """Each is [B, A], and zero at padding."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor
    router_losses: Tensor


class ActorCritic(nn.Module):
    def __init__(
        self, actor: Network, critic: Backbone | None, value_head: ValueHead | None, settings: PolicySettings
    ) -> None:
        super().__init__()
        self.actor, self.critic, self.value_head = actor, critic, value_head
        self.temperature, self.vf_coef = settings.temperature, settings.critic.vf_coef
        self.gradient_checkpointing = settings.gradient_checkpointing

    def forward(self, batch: Batch | None, train_actor: bool = True, with_entropy: bool = False) -> Predictions | None:
        """An empty call does nothing but tell FSDP2 which module is the root."""
        if batch is None:
            return None
        with torch.set_grad_enabled(train_actor and torch.is_grad_enabled()):
            hidden_states, router_losses = self.actor.hidden_states_and_router_losses(
                batch, self.gradient_checkpointing
            )
            log_probs, entropies = action_log_probs(
                self.actor, hidden_states, batch.actions, self.temperature, with_entropy
            )
        if self.value_head is None:
            return Predictions(*map(batch.scatter, (log_probs, entropies, torch.zeros_like(log_probs), router_losses)))
        if self.critic is None:
            # The same numbers, with only `vf_coef` of the value loss's gradient let through to the policy.
            hidden_states = hidden_states.detach() + self.vf_coef * (hidden_states - hidden_states.detach())
        else:
            hidden_states = self.critic.action_hidden_states(batch, self.gradient_checkpointing)
        return Predictions(*map(batch.scatter, (log_probs, entropies, self.value_head(hidden_states), router_losses)))

    def micro_batches(self, batch: Batch, budget: int, rows: list[int]) -> list[list[int]]:
        trunk = self.critic if self.critic is not None and not self.critic.packs else self.actor
        sides = [rows]
        for own in filter(None, [self.actor, self.critic]):  # each may have a switch of its own
            sides = [
                part for side in sides for part in split_at_length(batch.lengths.tolist(), side, own.longrope_switch)
            ]
        return [plan for side in sides for plan in trunk.micro_batches(batch, budget, side)]


def trained(module: nn.Module | None) -> list[nn.Parameter]:
    return [] if module is None else [parameter for parameter in module.parameters() if parameter.requires_grad]
