"""At start-up, each fast path of a forward pass must reproduce the model's own, or it is not used."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import Batch
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import UsageError, brief
from rlhf.models import model_utils, pretrained
from rlhf.models.loading import ModelSource
from rlhf.models.network import Backbone, Network, PlainNetwork
from rlhf.models.weight_swapping import replacements_for, swapped_in
from rlhf.runtime import memory

log = logging.getLogger(__name__)

STEPS = 3  # of decoding, in a check
PROBE_TEXT = "Some plain words, to see how the model reads them: 1, 2 and 3."


def probe_tokens(source: ModelSource) -> list[int]:
    """The ids of some ordinary text, on which the checks run."""
    ids = source.tokenizer.encode(PROBE_TEXT, add_special_tokens=False) or [0]
    switch = pretrained.longrope_switch(source.config)  # the checks add a few tokens, and must stay below it
    length = max(min(24, source.context_length or 24, switch - STEPS if switch else 24), STEPS + 2)
    return (ids * length)[:length]


@torch.no_grad()
def verified_network(model: Any, probe: list[int]) -> Network:
    """The model with those fast paths that are exact on it. Call this under the run's autocast."""
    name = type(model).__name__
    network = Network(model)
    tokens = torch.tensor([probe], device=network.device)
    with with_nonzero_weights(network):
        if reason := mismatch(lambda: _head_error(network, tokens), network):
            network = PlainNetwork(model)
            log.warning(f"{name} makes its logits in its own way ({reason}), so they take the plain, slower path.")
        network.typical_hidden_state = network.hidden_states(tokens)[0].float().mean(0)
        if reason := mismatch(lambda: _causality_error(network, tokens), network):
            raise UsageError(
                f"Cannot train a {name}: its logits for a token depend on more than the tokens before it ({reason}). "
                "Give a causal language model."
            )
        enable_fast_paths(network, probe)
    return network


@torch.no_grad()
def enable_fast_paths(trunk: Backbone, probe: list[int]) -> None:
    """Switch on a trunk's fast paths. Many models cannot pack, and they lose little, so there is no notice."""
    rows = [probe, probe[1:], probe[1:3], probe[:2] + probe[::-1]]
    batch = Batch.of([Episode(EpisodeId(), 0, 0, row, [False] + [True] * (len(row) - 1)) for row in rows])
    batch = batch.select(range(len(rows)), trunk.device)
    with with_nonzero_weights(trunk):
        sizes = batch.mask.sum(1).tolist()
        expected = trunk.action_hidden_states(batch).split(sizes)

        def worst_error() -> float:
            errors = map(relative_error, trunk.action_hidden_states(batch).split(sizes), expected)
            return float(torch.tensor(list(errors)).max())  # Python's own could pass over a NaN

        def is_exact() -> bool:
            return mismatch(worst_error, trunk) is None

        trunk.fuses_adapters = model_utils.has_adapter(trunk.model)
        trunk.fuses_adapters = trunk.fuses_adapters and is_exact()
        trunk.packs = model_utils.has_plain_attention(trunk.model)
        trunk.packs = trunk.packs and is_exact()


def with_nonzero_weights(backbone: Backbone) -> AbstractContextManager[None]:
    """A fresh adapter is zero, so a path that skipped it would pass a check. Inside this, it is random."""
    return swapped_in(replacements_for(backbone.model, _never_zero))


def _never_zero(weight: Tensor) -> Tensor:
    if weight.any():
        return weight
    return 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).to(weight)


def mismatch(measure_error: Callable[[], float], network: Backbone) -> str | None:
    """How a check has failed, or None if it has passed."""
    try:
        error = measure_error()
    except Exception as exception:  # an architecture that we have never seen may fail in any way
        if memory.is_out_of_memory(exception):
            raise
        return brief(exception)
    tolerance = 0.05 if torch.is_autocast_enabled(network.device.type) else 2e-4
    return None if error < tolerance else f"relative error {error:.1g}"


def _own_logits(network: Network, tokens: Tensor) -> Tensor:
    return network.model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[0]


def relative_error(logits: Tensor, expected: Tensor) -> float:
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
    return relative_error(logits, _own_logits(network, tokens))


def _causality_error(network: Network, tokens: Tensor) -> float:
    """How far the logits of the first two of these tokens [1, T] change when all the later ones are replaced."""
    replaced = tokens.clone()
    replaced[:, 2:] = 0
    head = network.head()
    return relative_error(head(network.hidden_states(replaced)[0, :2]), head(network.hidden_states(tokens)[0, :2]))
