"""At start-up, each fast path must reproduce the model's own forward pass, or it is not used."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import Batch
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import UsageError, brief
from rlhf.inference.decoders import DECODERS, Decoder, PackedDecoder, PlainDecoder
from rlhf.inference.inference_weights import InferenceWeights
from rlhf.inference.multi_turn_cache import ResumingDecoder
from rlhf.models import model_utils
from rlhf.models.network import Backbone, Network, PlainNetwork
from rlhf.models.reference import places, substituted
from rlhf.runtime import memory

log = logging.getLogger(__name__)

STEPS = 3


@torch.no_grad()
def fastest_exact(model: Any, probe: list[int]) -> tuple[Network, type[Decoder]]:
    """Call under the run's autocast. `probe` is the ids of some ordinary text, at least a few tokens long."""
    name = type(model).__name__
    plain = PlainNetwork(model)
    tokens = torch.tensor([probe], device=plain.device)
    # A fresh adapter is zero, and a path that skipped it would pass.
    with substituted(places(model, _never_zero)):
        network = Network(model)
        if reason := _failure(lambda: _head_error(network, tokens), network):
            network = plain
            log.warning(f"{name} makes its logits in its own way ({reason}), so they take the plain, slower path.")
        network.typical_hidden_state = network.hidden_states(tokens)[0].float().mean(0)
        enable_fast_paths(network, probe)
        reasons: list[str] = []
        for decoder in (decoder for decoder in DECODERS if network.packs or decoder is not PackedDecoder):
            if (reason := _failure(lambda: _decoder_error(network, decoder, probe), network)) is None:  # noqa: B023
                if decoder is PlainDecoder:
                    log.warning(f"{name}'s cache is not exact here ({reasons[-1]}), so sampling runs without it.")
                return network, decoder
            reasons.append(reason)
    raise UsageError(
        f"Cannot train a {name}: its logits for a token depend on more than the tokens before it ({reasons[-1]}). "
        "Give a causal language model."
    )


@torch.no_grad()
def can_resume(model: Any, network: Network, decoder: type[Decoder], probe: list[int]) -> bool:
    """Whether an episode's cache can be kept between its turns. Call it as `fastest_exact`."""
    with substituted(places(model, _never_zero)):
        reason = (
            "it has none" if decoder is PlainDecoder else _failure(lambda: _resuming_error(network, probe), network)
        )
    if reason:
        name = type(model).__name__
        log.warning(f"{name}'s cache cannot be kept between turns ({reason}), so each turn reads the whole episode.")
    return reason is None


@torch.no_grad()
def enable_fast_paths(trunk: Backbone, probe: list[int]) -> None:
    """Switch on a trunk's fast paths. Many models cannot pack, and they lose little, so there is no notice."""
    rows = [probe, probe[1:], probe[1:3], probe[:2] + probe[::-1]]
    batch = Batch.of([Episode(EpisodeId(), 0, 0, row, [False] + [True] * (len(row) - 1)) for row in rows])
    batch = batch.select(range(len(rows)), trunk.device)
    with substituted(places(trunk.model, _never_zero)):
        sizes = batch.mask.sum(1).tolist()
        expected = trunk.action_hidden_states(batch).split(sizes)

        def worst_error() -> float:
            errors = map(_relative_error, trunk.action_hidden_states(batch).split(sizes), expected)
            return float(torch.tensor(list(errors)).max())  # Python's own could pass over a NaN

        def is_exact() -> bool:
            return _failure(worst_error, trunk) is None

        trunk.fuses_adapters = model_utils.has_adapter(trunk.model)
        trunk.fuses_adapters = trunk.fuses_adapters and is_exact()
        trunk.packs = model_utils.attends_plainly(trunk.model)
        trunk.packs = trunk.packs and is_exact()


@torch.no_grad()
def can_copy(network: Network, copies: InferenceWeights, probe: list[int]) -> bool:
    """Call it as `fastest_exact`."""
    tokens = torch.tensor([probe], device=network.device)

    def error() -> float:
        expected = network.head()(network.hidden_states(tokens)[0])
        with copies.in_use():
            return _relative_error(network.head(copies.of_head)(network.hidden_states(tokens)[0]), expected)

    with substituted(places(network.model, _never_zero)):
        reason = _failure(error, network)
    if reason:
        name = type(network.model).__name__
        log.warning(f"Copies of {name}'s layers are not exact ({reason}), so sampling runs without them.")
    return reason is None


def _never_zero(weight: Tensor) -> Tensor:
    if weight.any():
        return weight
    return 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).to(weight)


def _failure(measure_error: Callable[[], float], network: Backbone) -> str | None:
    try:
        error = measure_error()
    except Exception as exception:  # an architecture that we have never seen may fail in any way
        if memory.ran_out(exception):
            raise
        return brief(exception)
    tolerance = 0.05 if torch.is_autocast_enabled(network.device.type) else 2e-4
    return None if error < tolerance else f"relative error {error:.1g}"


def _own_logits(network: Network, tokens: Tensor) -> Tensor:
    return network.model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[0]


def _relative_error(logits: Tensor, expected: Tensor) -> float:
    """[N, V], [N, V] → the mean error, against the logits' own spread. Tokens that both rule out are ignored."""
    logits, expected = logits.float(), expected.float()
    compared = logits.isfinite() | expected.isfinite()
    deviations = expected - expected.where(compared, torch.nan).nanmean(-1, keepdim=True)
    return float((logits - expected)[compared].abs().mean() / deviations[compared].abs().mean().clamp(min=1e-3))


def _head_error(network: Network, tokens: Tensor) -> float:
    hidden_states = network.hidden_states(tokens)[0]
    if torch.is_autocast_enabled(network.device.type):
        # Our centred head rounds less than the model's, by too much to compare them.
        logits = network.finish(network.output_layer(hidden_states))
    else:
        logits = network.head()(hidden_states)
    return _relative_error(logits, _own_logits(network, tokens))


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
    return _relative_error(head(torch.cat(found)), head(torch.cat(expected)))


def _resuming_error(network: Network, probe: list[int]) -> float:
    """Ragged rows go on in another order, with unequal replies."""
    first, second, device = ResumingDecoder(network), ResumingDecoder(network), network.device
    rows = [probe[:-STEPS], probe[1:3]]
    first.prefill(rows)
    kv_caches = [first.past(row, len(rows[0]) - len(rows[row]), len(rows[row])) for row in (1, 0)]
    rows = [rows[1] + probe[-1:], rows[0] + probe[:2]]
    found = [second.prefill(rows, kv_caches), second.decode(torch.tensor(probe[:2], device=device))]
    rows += [[*row, token] for row, token in zip(rows, probe, strict=False)]
    expected = [network.hidden_states(torch.tensor([row], device=device))[0, -1:] for row in rows]
    head = network.head()
    return _relative_error(head(torch.cat(found)), head(torch.cat(expected)))
