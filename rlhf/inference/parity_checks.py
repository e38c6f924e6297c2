"""At start-up, each of the local engine's fast paths must reproduce the plain forward pass, or it is not used.

Call these checks within the policy's `for_inference`.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from rlhf.inference.decoders import CachedDecoder, Decoder, PackedDecoder, PlainDecoder, ReadyMaskDecoder
from rlhf.inference.inference_weights import InferenceWeights
from rlhf.inference.multi_turn_cache import ResumingDecoder
from rlhf.models.network import Network
from rlhf.models.parity_checks import DECODE_STEPS, mismatch, relative_error, with_nonzero_weights
from rlhf.models.policy import Policy

log = logging.getLogger(__name__)


def fastest_decoder(policy: Policy) -> type[Decoder]:
    """The fastest decoder that is exact on this model."""
    candidates = (PackedDecoder, ReadyMaskDecoder, CachedDecoder)
    for decoder in candidates if policy.network.packs else candidates[1:]:
        reason = _failure(policy, _decoder_error, decoder)
        if reason is None:
            return decoder
    log.warning(f"{_name(policy)}'s cache is not exact here ({reason}), so sampling runs without it.")
    return PlainDecoder


def can_keep_cache(policy: Policy, decoder: type[Decoder]) -> bool:
    """Whether an episode's KV cache can be kept between its turns."""
    reason = "it has none" if decoder is PlainDecoder else _failure(policy, _resuming_error)
    if reason:
        log.warning(
            f"{_name(policy)}'s cache cannot be kept between turns ({reason}), so each turn reads the whole episode."
        )
    return reason is None


def are_exact(policy: Policy, weights: InferenceWeights) -> bool:
    """Whether the copies give the logits of the layers that they replace."""
    reason = _failure(policy, _copies_error, weights)
    if reason:
        log.warning(f"Copies of {_name(policy)}'s layers are not exact ({reason}), so sampling runs without them.")
    return reason is None


def _name(policy: Policy) -> str:
    return type(policy.network.model).__name__


def _failure(policy: Policy, measure_error: Callable[..., float], *arguments: object) -> str | None:
    with with_nonzero_weights(policy.network):
        return mismatch(lambda: measure_error(policy.network, policy.probe, *arguments), policy.network)


def _copies_error(network: Network, probe: list[int], weights: InferenceWeights) -> float:
    tokens = network.tensor([probe])
    expected = network.head()(network.hidden_states(tokens)[0])
    with weights.in_use():
        return relative_error(network.head(weights.copies_head)(network.hidden_states(tokens)[0]), expected)


def _decoder_error(network: Network, probe: list[int], decoder_type: type[Decoder]) -> float:
    """Decode rows of unequal length, dropping and repeating some on the way."""
    decoder = decoder_type(network)
    prompts = [probe[:-DECODE_STEPS], probe[-1:], probe[1:3]]
    prefilled = decoder.prefill(prompts)
    rows = prompts
    for step in range(1, DECODE_STEPS + 1):
        order = [2, 1, 1] if step == 2 else [0, 1, 2]
        decoder.keep(network.tensor(order))
        rows = [[*rows[row], probe[(step + index) % len(probe)]] for index, row in enumerate(order)]
        decoded = decoder.decode(network.tensor([row[-1] for row in rows]))
    return _error_against_plain_pass(network, prompts + rows, [prefilled, decoded])


def _resuming_error(network: Network, probe: list[int]) -> float:
    """Continue rows of unequal length from their KV caches, in another order and with unequal replies."""
    long = probe[:-DECODE_STEPS]
    short = probe[1:3]
    decoder = ResumingDecoder(network)
    decoder.prefill([long, short])
    kv_caches = [decoder.kv_cache(1, len(long) - len(short), short), decoder.kv_cache(0, 0, long)]
    rows = [short + probe[-1:], long + probe[:2]]
    hidden_states = [decoder.prefill(rows, kv_caches), decoder.decode(network.tensor(probe[:2]))]
    return _error_against_plain_pass(network, [*rows, rows[0] + probe[:1], rows[1] + probe[1:2]], hidden_states)


def _error_against_plain_pass(network: Network, rows: list[list[int]], hidden_states: list[Tensor]) -> float:
    """Compare the hidden state after each row with that from a pass over the row alone, without padding."""
    expected = [network.hidden_states(network.tensor([row]))[0, -1:] for row in rows]
    head = network.head()
    return relative_error(head(torch.cat(hidden_states)), head(torch.cat(expected)))
