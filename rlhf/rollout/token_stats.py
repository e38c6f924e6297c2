"""Each action's log-prob under the policy and the reference, the policy's entropy, and the KL between the two."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.algorithms.kl import entropy, estimated_kl, kl_and_entropy
from rlhf.batch import Batch
from rlhf.episode import Episode, TokenStats
from rlhf.models.log_probs import chunk_rows, distribution, gather_log_probs
from rlhf.models.network import Head
from rlhf.models.reference import ReferenceChunk
from rlhf.rollout.sampling import Sampled
from rlhf.rollout.spec import RolloutSpec


def token_stats(
    spec: RolloutSpec, head: Head, episodes: Sequence[Episode], sampled: Sequence[Sampled], hidden_states: list[Tensor]
) -> list[TokenStats]:
    """`head` and `hidden_states` ([A, H] for each episode) are the policy's. The reference must be loaded."""
    reference = spec.reference
    temperature = spec.temperature or 1
    stats = {}

    def forward(filler: Batch) -> object:
        return reference and next(reference.score(filler, temperature, 1))

    for rows, batch in spec.policy.micro_batches(episodes, (reference or spec.policy.network).micro_batches, forward):
        states = torch.cat([hidden_states[row] for row in rows])
        chunk_size = chunk_rows(spec.policy.network, len(states), 8)  # several tensors of that size are alive together
        actions = batch.actions
        reference_chunks = reference.score(batch, temperature, chunk_size) if reference else iter(())
        tables = []
        for start in range(0, len(states), chunk_size):
            chunk = slice(start, start + chunk_size)
            reference_chunk = next(reference_chunks, None)
            log_p = distribution(head, states[chunk], temperature)
            tables.append(_compare(log_p, actions[chunk], reference_chunk))
        by_row = torch.cat(tables, dim=1).cpu().split([len(hidden_states[row]) for row in rows], dim=1)
        for row, table in zip(rows, by_row, strict=True):
            log_probs, *others = table.tolist()
            if spec.engine.shares_weights:
                log_probs = sampled[row].log_probs
            stats[row] = TokenStats(sampled[row].log_probs, log_probs, *others)
    return [stats[row] for row in range(len(episodes))]


def _compare(log_p: Tensor, actions: Tensor, reference: ReferenceChunk | None) -> Tensor:
    """[n, V], [n] → [2 or 4, n]: the log-probs, the entropies and, with a reference, its log-probs and the KLs."""
    log_probs = gather_log_probs(log_p, actions)
    if reference is None:
        return torch.stack([log_probs, entropy(log_p)])
    if reference.distributions is None:
        kls = estimated_kl(log_probs, reference.log_probs)
        entropies = entropy(log_p)
    else:
        kls, entropies = kl_and_entropy(log_p, reference.distributions)
    return torch.stack([log_probs, entropies, reference.log_probs, kls])
