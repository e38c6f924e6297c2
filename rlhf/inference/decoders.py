"""Ways to get the next position's features for a batch of growing sequences, fastest first."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.batch import padded
from rlhf.inference.kv_cache import KVCacheLayer, moved_places
from rlhf.models import model_utils
from rlhf.models.network import Network
from rlhf.models.packing import by_rows


class Decoder(Protocol):
    def __init__(self, network: Network) -> None: ...

    def prefill(self, contexts: Sequence[Sequence[int]]) -> Tensor:
        """→ [B, H]"""

    def decode(self, tokens: Tensor) -> Tensor:
        """[B] → [B, H]"""

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, in this order. A row may be repeated."""


class CachedDecoder:
    """The model's cache, with contexts padded on the left."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.cache: Any = None

    def prefill(self, contexts: Sequence[Sequence[int]]) -> Tensor:
        tokens, positions = self._padded(contexts)
        return self._run(tokens, self.mask, positions)

    def _padded(self, contexts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Sets the mask, and returns the tokens [B, T] and their positions [B, T]."""
        device = self.network.device
        tokens = padded((context[::-1] for context in contexts), torch.long).flip(1).to(device)
        self.mask = padded(([1] * len(context) for context in contexts), torch.long).flip(1).to(device)
        return tokens, (self.mask.cumsum(1) - 1).clamp(min=0)

    def decode(self, tokens: Tensor) -> Tensor:
        positions = self.mask.sum(1, keepdim=True)
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self._run(tokens[:, None], self._step_mask(), positions)

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)  # unlike batch_select_indices, it also works on recurrent layers
        self.mask = self.mask[rows]

    def _step_mask(self) -> Tensor:
        return self.mask

    def _run(self, tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        cache = {self.network.cache_name: self.cache}
        hidden_states, self.cache = self.network.run(
            input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=True, **cache
        )
        return hidden_states[:, -1]


class ReadyMaskDecoder(CachedDecoder):
    """Hands full attention its finished mask. transformers reads an unfinished one on the host, at every token."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._attends_plainly = model_utils.has_plain_attention(network.model)

    def _step_mask(self) -> Tensor:
        return self.mask[:, None, None, :].bool() if self._attends_plainly else self.mask


class PackedDecoder(ReadyMaskDecoder):
    """For a network that packs. It reads the contexts so, and its cache grows and shrinks in place."""

    def prefill(self, contexts: Sequence[Sequence[int]]) -> Tensor:
        _, positions = self._padded(contexts)
        packing = self.network.packing(contexts)
        hidden_states, self.cache = self.network.run(**packing.inputs(), use_cache=True)
        places = packing.places.gather(1, positions)
        for index, layer in enumerate(self.cache.layers):
            self.cache.layers[index] = KVCacheLayer(by_rows(layer.keys, places), by_rows(layer.values, places))
        return hidden_states[0, places[:, -1]]

    def keep(self, rows: Tensor) -> None:
        mask, moved = self.mask[rows], moved_places(rows)
        padding = mask.shape[1] - int(mask.sum(1).max())
        for layer in self.cache.layers:
            layer.keep(rows, moved, padding)
        self.mask = mask[:, padding:]


class PlainDecoder:
    """No cache: the whole sequence runs again for each token, exactly as it does in training."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def prefill(self, contexts: Sequence[Sequence[int]]) -> Tensor:
        self.tokens = padded(contexts, torch.long).to(self.network.device)
        self.lengths = torch.tensor([len(context) for context in contexts], device=self.network.device)
        return self._run()

    def decode(self, tokens: Tensor) -> Tensor:
        self.tokens = F.pad(self.tokens, (0, 1)).scatter(1, self.lengths[:, None], tokens[:, None])
        self.lengths = self.lengths + 1
        return self._run()

    def keep(self, rows: Tensor) -> None:
        self.tokens, self.lengths = self.tokens[rows], self.lengths[rows]

    def _run(self) -> Tensor:
        rows = torch.arange(len(self.tokens), device=self.tokens.device)
        return self.network.hidden_states(self.tokens)[rows, self.lengths - 1]
