"""At start-up, each of the local engine's fast paths must reproduce the plain forward pass, or it is not used.

Call these without gradients, under the run's autocast. `probe` is the ids of some ordinary text.
"""

import logging
from functools import partial

import torch

from rlhf.inference.decoders import CachedDecoder, Decoder, PackedDecoder, PlainDecoder, ReadyMaskDecoder
from rlhf.inference.inference_weights import InferenceWeights
from rlhf.inference.multi_turn_cache import ResumingDecoder
from rlhf.models.network import Network
from rlhf.models.parity_checks import STEPS, mismatch, relative_error, with_nonzero_weights

log = logging.getLogger(__name__)


def fastest_decoder(network: Network, probe: list[int]) -> type[Decoder]:
    candidates: list[type[Decoder]] = [PackedDecoder, ReadyMaskDecoder, CachedDecoder]
    with with_nonzero_weights(network):
        for decoder in candidates if network.packs else candidates[1:]:
            reason = mismatch(partial(_decoder_error, network, decoder, probe), network)
            if reason is None:
                return decoder
    log.warning(f"{type(network.model).__name__}'s cache is not exact here ({reason}), so sampling runs without it.")
    return PlainDecoder


def can_keep_cache(network: Network, decoder: type[Decoder], probe: list[int]) -> bool:
    """Whether an episode's KV cache can be kept between its turns."""
    with with_nonzero_weights(network):
        reason = (
            "it has none" if decoder is PlainDecoder else mismatch(lambda: _resuming_error(network, probe), network)
        )
    if reason:
        name = type(network.model).__name__
        log.warning(f"{name}'s cache cannot be kept between turns ({reason}), so each turn reads the whole episode.")
    return reason is None


def are_exact(weights: InferenceWeights, network: Network, probe: list[int]) -> bool:
    tokens = torch.tensor([probe], device=network.device)

    def error() -> float:
        expected = network.head()(network.hidden_states(tokens)[0])
        with weights.in_use():
            return relative_error(network.head(weights.of_head)(network.hidden_states(tokens)[0]), expected)

    with with_nonzero_weights(network):
        reason = mismatch(error, network)
    if reason:
        name = type(network.model).__name__
        log.warning(f"Copies of {name}'s layers are not exact ({reason}), so sampling runs without them.")
    return reason is None


def _decoder_error(network: Network, decoder_type: type[Decoder], probe: list[int]) -> float:
    """Decode ragged rows, dropping and repeating some, and compare with each row's own pass, alone and unpadded."""
    decoder, head, device = decoder_type(network), network.head(), network.device
    rows = [probe[:-STEPS], probe[-1:], probe[1:3]]
    found, expected = [], []
    for step in range(STEPS + 1):
        if step == 0:
            hidden_states = decoder.prefill(rows)
        else:
            order = [2, 1, 1] if step == 2 else range(len(rows))
            decoder.keep(torch.tensor(order, device=device))
            rows = [[*rows[row], probe[(step + place) % len(probe)]] for place, row in enumerate(order)]
            hidden_states = decoder.decode(torch.tensor([row[-1] for row in rows], device=device))
        if step in (0, STEPS):
            found.append(hidden_states)
            expected += [network.hidden_states(torch.tensor([row], device=device))[0, -1:] for row in rows]
    return relative_error(head(torch.cat(found)), head(torch.cat(expected)))


def _resuming_error(network: Network, probe: list[int]) -> float:
    """Ragged rows go on in another order, with unequal replies."""
    first, second, device = ResumingDecoder(network), ResumingDecoder(network), network.device
    rows = [probe[:-STEPS], probe[1:3]]
    first.prefill(rows)
    kv_caches = [first.kv_cache(row, len(rows[0]) - len(rows[row]), rows[row]) for row in (1, 0)]
    rows = [rows[1] + probe[-1:], rows[0] + probe[:2]]
    found = [second.prefill(rows, kv_caches), second.decode(torch.tensor(probe[:2], device=device))]
    rows += [[*row, token] for row, token in zip(rows, probe, strict=False)]
    expected = [network.hidden_states(torch.tensor([row], device=device))[0, -1:] for row in rows]
    head = network.head()
    return relative_error(head(torch.cat(found)), head(torch.cat(expected)))
