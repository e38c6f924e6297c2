"""The one log-prob function, and its use on many positions within bounded memory."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.algorithms.kl import entropy
from rlhf.policy.network import Head, Network

CHUNK_ELEMENTS = 2**26  # logits that exist at once: 256 MiB


def distribution(head: Head, features: Tensor, temperature: float) -> Tensor:
    """[N, H] → fp32 [N, V]: log softmax(logits / T). The sampler, the reference and the learner all call this."""
    logits = head(features)
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def chosen(log_probs: Tensor, actions: Tensor) -> Tensor:
    """[N, V], [N] → [N]"""
    return log_probs.gather(-1, actions[:, None]).squeeze(-1)


def chunk_rows(network: Network) -> int:
    return max(CHUNK_ELEMENTS // network.vocabulary_size, 1)


def action_log_probs(
    network: Network, features: Tensor, actions: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """[N, H], [N] → log-probs [N] and entropies [N] (zero unless asked for), both differentiable."""
    head = network.head()

    def one_chunk(features: Tensor, actions: Tensor) -> Tensor:
        log_probs = distribution(head, features, temperature)
        picked = chosen(log_probs, actions)
        return torch.stack([picked, entropy(log_probs) if with_entropy else torch.zeros_like(picked)])

    size = chunk_rows(network) if network.chunkable else len(features)
    # The backward pass starts from the last chunk, so that one is kept and only the others are computed again.
    *early, last = zip(features.split(size), actions.split(size), strict=True)
    results = [checkpoint(one_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early]
    log_probs, entropies = torch.cat([*results, one_chunk(*last)], dim=1)
    return log_probs, entropies
