"""Each action's log-prob under the policy and the reference, the policy's entropy, and the KL between the two."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.algorithms.kl import entropy, estimated_kl, kl_and_entropy, partly_estimated_kl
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
        by_chunk = []
        for start in range(0, len(states), chunk_size):
            chunk = slice(start, start + chunk_size)
            reference_chunk = next(reference_chunks, None)
            log_p = distribution(head, states[chunk], temperature)
            by_chunk.append(_compare(log_p, actions[chunk], reference_chunk))
        lengths = [len(hidden_states[row]) for row in rows]
        columns = [torch.cat(chunks).cpu().split(lengths) for chunks in zip(*by_chunk, strict=True)]
        for row, *fields in zip(rows, *columns, strict=True):
            log_probs, *others = map(Tensor.tolist, fields)
            if spec.engine.shares_weights:
                log_probs = sampled[row].log_probs
            stats[row] = TokenStats(sampled[row].log_probs, log_probs, *others)
    return [stats[row] for row in range(len(episodes))]


def _compare(log_p: Tensor, actions: Tensor, reference: ReferenceChunk | None) -> list[Tensor]:
    """[n, V], [n] → the fields of `TokenStats` from `log_probs` on, as far as the reference gives them."""
    log_probs = gather_log_probs(log_p, actions)
    if reference is None:
        return [log_probs, entropy(log_p)]
    top = [field for field in (reference.top_tokens, reference.top_log_probs) if field is not None]
    if reference.distributions is not None:
        kls, entropies = kl_and_entropy(log_p, reference.distributions)
        return [log_probs, entropies, reference.log_probs, kls, *top]
    if top:
        tokens, top_log_q = top
        is_top = (tokens == actions[:, None]).any(1)
        kls = partly_estimated_kl(log_probs, reference.log_probs, log_p.gather(1, tokens), top_log_q, is_top)
    else:
        kls = estimated_kl(log_probs, reference.log_probs)
    return [log_probs, entropy(log_p), reference.log_probs, kls, *top]
