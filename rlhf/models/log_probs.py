"""Log-probs are computed here for the sampler, the reference and the learner, in chunks that bound the memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.algorithms.kl import entropy
from rlhf.models.model_utils import trained_weights
from rlhf.models.network import Head, Network

CHUNK_ELEMENTS = 2**26  # logits that exist at once: 256 MiB
CHUNKS_ON_A_GPU = 8  # at most, in a micro-batch. So its chunks grow with the micro-batch, which is sized to the memory


def distribution(head: Head, hidden_states: Tensor, temperature: float) -> Tensor:
    """[N, H] → fp32 [N, V]: log softmax(logits / T)."""
    return tempered_logits(head, hidden_states, temperature).log_softmax(-1)


def tempered_logits(head: Head, hidden_states: Tensor, temperature: float) -> Tensor:
    """[N, H] → fp32 [N, V]: logits / T. The sampler, the reference and the learner all start from this."""
    logits = head(hidden_states)
    return logits if temperature == 1 else logits / temperature


def gather_log_probs(log_probs: Tensor, actions: Tensor) -> Tensor:
    """[N, V], [N] → [N]: the log-prob of each row's action."""
    return log_probs.gather(-1, actions[:, None]).squeeze(-1)


def chunk_rows(network: Network, positions: int, cpu_divisor: int = 1) -> int:
    """How many of a micro-batch's positions get their logits at once. A CPU is no slower with fewer, and a GPU is."""
    rows = CHUNK_ELEMENTS // network.vocabulary_size
    return max(rows // cpu_divisor if network.device.type == "cpu" else max(rows, positions // CHUNKS_ON_A_GPU), 1)


def action_log_probs(
    network: Network, hidden_states: Tensor, actions: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """[N, H], [N] → log-probs [N] and entropies [N] (zero unless asked for), both differentiable.

    With several tokens for each position, [N, K], the log-probs are [N, K].
    """
    head = network.head()

    def one_chunk(hidden_states: Tensor, actions: Tensor) -> Tensor:
        """[n, K + 1], with the entropy last."""
        tokens = actions[:, None] if actions.ndim == 1 else actions
        if not with_entropy:
            return F.pad(_Chosen.apply(tempered_logits(head, hidden_states, temperature), tokens), (0, 1))
        log_probs = distribution(head, hidden_states, temperature)
        return torch.cat([log_probs.gather(1, tokens), entropy(log_probs)[:, None]], dim=1)

    positions = len(hidden_states)
    size = chunk_rows(network, positions) if network.chunkable else positions
    is_frozen = network.chunkable and not trained_weights(network.output_layer)
    if is_frozen and hidden_states.requires_grad and not with_entropy and actions.ndim == 1:
        log_probs = _with_eager_gradients(one_chunk, hidden_states, actions, chunk_rows(network, positions, 4))
        return log_probs, torch.zeros_like(log_probs)
    # The backward pass starts from the last chunk, so that one is kept and only the others are recomputed.
    *early, last = zip(hidden_states.split(size), actions.split(size), strict=True)
    results = [checkpoint(one_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early]
    table = torch.cat([*results, one_chunk(*last)])
    return table[:, :-1].reshape(actions.shape), table[:, -1]


def _with_eager_gradients(
    one_chunk: Callable[[Tensor, Tensor], Tensor], hidden_states: Tensor, actions: Tensor, size: int
) -> Tensor:
    """Log-probs [N] under a frozen head, where each depends only on its own hidden state.

    So each gradient is taken at once, and no logits are kept or recomputed for the backward pass.
    """
    values = []
    gradients: list[Tensor] = []
    for chunk, chunk_actions in zip(hidden_states.detach().split(size), actions.split(size), strict=True):
        log_probs = one_chunk(chunk.requires_grad_(), chunk_actions)[:, 0]
        values.append(log_probs.detach())
        with torch.autocast(hidden_states.device.type, enabled=False):
            gradients += torch.autograd.grad(log_probs.sum(), chunk)
    return torch.cat(values) + ((hidden_states - hidden_states.detach()) * torch.cat(gradients)).sum(-1)


class _Chosen(torch.autograd.Function):
    """Logits [N, V] and tokens [N, K] → those tokens' log-probs [N, K].

    Its backward pass works in place, where torch's copies twice.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        context.save_for_backward(log_probs, tokens)
        return log_probs.gather(1, tokens)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        log_probs, tokens = context.saved_tensors
        return log_probs.exp_().mul_(-gradient.sum(1, keepdim=True)).scatter_add_(1, tokens, gradient), None
