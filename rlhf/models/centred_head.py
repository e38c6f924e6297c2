"""An output layer with only the small, varying part of its logits computed in half precision.

GPT-2's logits sit near −74, where bf16 steps by 0.5. So with w̄ a typical row and h̄ typical features,
W h = (W − w̄)(h − h̄) + (W − w̄) h̄ + w̄ h. The last two terms are cheap, and are fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TYPICAL_ROWS = 1024  # the equation holds for any w̄, so a sample of the rows will do
# Weights centred at once. An fp32 copy of them all can take gigabytes, and a CPU is fastest within its cache.
PIECE = {"cpu": 2**18}
USUAL_PIECE = 2**24


def centred(layer: nn.Linear, typical_hidden_state: Tensor | None, keeps_level: bool) -> Callable[[Tensor], Tensor]:
    """[N, H] → fp32 [N, V]. Without `keeps_level` it leaves out w̄ h, which a softmax ignores."""
    own_weight, bias = layer.weight, layer.bias  # by the time of a call, the layer may hold other values
    device_type, weight = own_weight.device.type, own_weight.detach()
    rows = max(PIECE.get(device_type, USUAL_PIECE) // layer.in_features, 1)
    differences = torch.empty_like(weight, dtype=torch.get_autocast_dtype(device_type))
    with torch.autocast(device_type, enabled=False):
        typical_row = weight[:: len(weight) // TYPICAL_ROWS + 1].float().mean(0)
        typical = torch.zeros_like(typical_row) if typical_hidden_state is None else typical_hidden_state
        at_typical = []
        for piece, rounded in zip(weight.split(rows), differences.split(rows), strict=True):
            exact = piece - typical_row
            rounded.copy_(exact)
            at_typical.append(F.linear(typical, exact))
        offsets = torch.cat(at_typical)

    def project(hidden_states: Tensor) -> Tensor:
        hidden_states = hidden_states.float()
        logits = _Centred.apply(hidden_states, own_weight, differences, offsets, typical)
        if bias is not None:
            logits = logits + bias
        return logits + (hidden_states * typical_row).sum(-1, keepdim=True) if keeps_level else logits

    return project


class _Centred(torch.autograd.Function):
    """(W − w̄) h, with w̄ as a constant. `weight` is here only to be given its gradient."""

    @staticmethod
    def forward(
        context: Any, hidden_states: Tensor, weight: Tensor, differences: Tensor, offsets: Tensor, typical: Tensor
    ) -> Tensor:
        context.save_for_backward(hidden_states, differences)
        return F.linear((hidden_states - typical).to(differences.dtype), differences).float().add_(offsets)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden_states, differences = context.saved_tensors
        gradient, (for_features, for_weight, *_) = gradient.to(differences.dtype), context.needs_input_grad
        of_features = gradient @ differences if for_features else None
        return of_features, gradient.T @ hidden_states.to(gradient.dtype) if for_weight else None, None, None, None
