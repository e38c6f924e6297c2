"""At start-up, each fast path of a forward pass must reproduce the model's own, or it is not used."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import Batch
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import UsageError, brief
from rlhf.models import model_utils, pretrained
from rlhf.models.loading import ModelSource
from rlhf.models.network import Backbone, Network, PlainNetwork
from rlhf.models.patching import patched, weight_patches, written_when_gathered
from rlhf.runtime import memory, sharding

log = logging.getLogger(__name__)

DECODE_STEPS = 3  # that a parity check of the sampler runs
PROBE_TEXT = "Some plain words, to see how the model reads them: 1, 2 and 3."


def probe_tokens(source: ModelSource) -> list[int]:
    """The ids of some ordinary text, on which the checks run."""
    ids = source.tokenizer.encode(PROBE_TEXT, add_special_tokens=False) or [0]
    switch = pretrained.longrope_switch(source.config)  # the checks add a few tokens, and must stay below it
    length = max(min(24, source.context_length or 24, switch - DECODE_STEPS if switch else 24), DECODE_STEPS + 2)
    return (ids * length)[:length]


@torch.no_grad()
def verified_network(model: Any, probe: list[int]) -> Network:
    """The model with those fast paths that are exact on it. Call this under the run's autocast."""
    name = type(model).__name__
    network = Network(model)
    tokens = network.tensor([probe])

    def head_error() -> float:
        hidden_states = network.hidden_states(tokens)[0]
        if torch.is_autocast_enabled(network.device.type):
            # The centred head rounds less than the model's own, by too much to compare them.
            logits = network.finish(network.output_layer(hidden_states))
        else:
            logits = network.head()(hidden_states)
        return relative_error(logits, network.model(**model_utils.unpadded_inputs(tokens), use_cache=False).logits[0])

    def causality_error() -> float:
        """How far the first two tokens' logits change when all the later tokens are replaced."""
        replaced = tokens.clone()
        replaced[:, 2:] = 0
        head = network.head()
        return relative_error(head(network.hidden_states(replaced)[0, :2]), head(network.hidden_states(tokens)[0, :2]))

    with with_nonzero_weights(network):
        if reason := mismatch(head_error, network):
            network = PlainNetwork(model)
            log.warning(f"{name} makes its logits in its own way ({reason}), so they take the plain, slower path.")
        network.typical_hidden_state = network.hidden_states(tokens)[0].float().mean(0)
        if reason := mismatch(causality_error, network):
            raise UsageError(
                f"Cannot train a {name}: its logits for a token depend on more than the tokens before it ({reason}). "
                "Give a causal language model."
            )
        enable_fast_paths(network, probe)
    return network


@torch.no_grad()
def enable_fast_paths(backbone: Backbone, probe: list[int]) -> None:
    """Switch on a backbone's exact fast paths. Many models cannot pack and lose little, so there is no warning."""
    rows = [probe, probe[1:], probe[1:3], probe[:2] + probe[::-1]]
    batch = Batch.of([Episode(EpisodeId(), 0, 0, row, [False] + [True] * (len(row) - 1)) for row in rows])
    batch = batch.select(range(len(rows)), backbone.device)
    with with_nonzero_weights(backbone):
        sizes = batch.mask.sum(1).tolist()
        expected = backbone.action_hidden_states(batch).split(sizes)

        def worst_error() -> float:
            errors = map(relative_error, backbone.action_hidden_states(batch).split(sizes), expected)
            return float(torch.tensor(list(errors)).max())  # Python's max could pass over a NaN

        # Each path is switched on for its check, and stays on if it passes.
        backbone.fuses_adapters = model_utils.has_adapter(backbone.model)
        backbone.fuses_adapters = backbone.fuses_adapters and mismatch(worst_error, backbone) is None
        backbone.packs = model_utils.has_plain_attention(backbone.model)
        backbone.packs = backbone.packs and mismatch(worst_error, backbone) is None


@contextmanager
def with_nonzero_weights(backbone: Backbone) -> Iterator[None]:
    """A fresh adapter is zero, so a path that skipped it would pass a check. Inside this, it is random."""
    model = backbone.model
    patches = weight_patches(model, lambda weight: weight if sharding.is_sharded(weight) else _random_if_zero(weight))
    whole = [patch for patch in patches if not sharding.is_sharded(patch.values)]
    sharded = [patch for patch in patches if sharding.is_sharded(patch.values)]
    blocks = model_utils.blocks(model)
    with patched(*whole), written_when_gathered(blocks, sharded, lambda patch: _random_if_zero(patch.owner[patch.key])):
        yield


def _random_if_zero(weight: Tensor) -> Tensor:
    if weight.any():
        return weight
    return 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).to(weight)


def mismatch(measure_error: Callable[[], float], network: Backbone) -> str | None:
    """Run a parity check. Returns why it failed, or None if it passed."""
    try:
        error = measure_error()
    except Exception as exception:  # an architecture that we have never seen may fail in any way
        if memory.is_out_of_memory(exception):
            raise
        return brief(exception)
    tolerance = 0.05 if torch.is_autocast_enabled(network.device.type) else 2e-4
    return None if error < tolerance else f"relative error {error:.1g}"


def relative_error(logits: Tensor, expected: Tensor) -> float:
    """[N, V], [N, V] → the mean error, against the logits' own spread. Tokens that both rule out are ignored."""
    logits = logits.float()
    expected = expected.float()
    compared = logits.isfinite() | expected.isfinite()
    deviations = expected - expected.where(compared, torch.nan).nanmean(-1, keepdim=True)
    return float((logits - expected)[compared].abs().mean() / deviations[compared].abs().mean().clamp(min=1e-3))
