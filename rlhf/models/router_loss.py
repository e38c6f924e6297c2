"""The router loss is the load-balancing loss that the config of a mixture of experts may ask for.

transformers computes it over a whole batch. Here it is computed for each row alone, as transformers does for a batch of
one, so that the gradient depends on neither the micro-batches nor the ranks.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from rlhf.errors import UsageError


@dataclass(frozen=True)
class RouterLoss:
    function: Callable[..., Tensor]  # the architecture's own
    experts_per_token: int
    coefficient: float

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, probe: list[int]) -> Self | None:
        """The model's router loss, or None if its own forward pass adds none. Call this with the weights gathered."""
        config = model.config.get_text_config()
        coefficient = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None)
        if not getattr(config, "output_router_logits", False) or not coefficient:
            return None
        tokens = torch.tensor([probe], device=model.device)
        output = model(input_ids=tokens, use_cache=False, output_router_logits=True)
        expected = output.get("aux_loss")
        if not torch.is_tensor(expected):
            return None
        function = getattr(inspect.getmodule(type(model.base_model)), "load_balancing_loss_func", None)
        experts_per_token = getattr(config, "num_experts_per_tok", None)
        if function and experts_per_token:
            loss = cls(function, experts_per_token, coefficient)
            actual = loss.of_rows(output.router_logits, [torch.arange(len(probe), device=model.device)])
            if torch.allclose(actual, coefficient * expected.float(), rtol=0.02):
                return loss
        raise UsageError(
            f"The config of this {type(model).__name__} asks for a router's loss of a kind that cannot be trained "
            "here. To train without it, set output_router_logits to false in its config.json."
        )

    def of_rows(self, router_logits: Sequence[Tensor], rows: Sequence[Tensor]) -> Tensor:
        """Each layer's logits [N, experts], and each row's indices among those N tokens → each row's loss [B]."""
        layers = [logits.flatten(0, -2).float() for logits in router_logits]
        experts = layers[0].shape[-1]
        losses = [
            self.function(tuple(logits[row] for logits in layers), experts, self.experts_per_token) for row in rows
        ]
        return self.coefficient * torch.stack(losses)
