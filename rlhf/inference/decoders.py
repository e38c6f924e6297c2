"""A decoder runs the prefill and the decode steps for a batch of growing sequences. The parity checks choose one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.batch import padded
from rlhf.inference.kv_cache import KVCacheLayer
from rlhf.models import model_utils
from rlhf.models.network import Network
from rlhf.models.packing import by_rows


@dataclass
class CachedDecoder:
    """Uses the model's own KV cache, with prompts padded on the left. Every decoder has its three public methods."""

    network: Network
    cache: Any = None
    _prepares_mask = False

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Read the prompts. Returns the hidden state after each [B, H]."""
        tokens, positions = self._padded(prompts)
        return self._run(tokens, self.mask, positions)

    def _padded(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Sets the mask, and returns the tokens [B, T] and their positions [B, T]."""
        device = self.network.device
        tokens = padded((prompt[::-1] for prompt in prompts), torch.long).flip(1).to(device)
        self.mask = padded(([1] * len(prompt) for prompt in prompts), torch.long).flip(1).to(device)
        return tokens, (self.mask.cumsum(1) - 1).clamp(min=0)

    def decode(self, tokens: Tensor) -> Tensor:
        """Append a token [B] to each row. Returns the hidden state after it [B, H]."""
        positions = self.mask.sum(1, keepdim=True)
        self.mask = F.pad(self.mask, (0, 1), value=1)
        mask = self.mask[:, None, None, :].bool() if self._prepares_mask else self.mask
        return self._run(tokens[:, None], mask, positions)

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, in this order. A row may be repeated."""
        self.cache.reorder_cache(rows)  # unlike batch_select_indices, it also works on recurrent layers
        self.mask = self.mask[rows]

    def _run(self, tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        cache = {self.network.cache_name: self.cache}
        hidden_states, self.cache = self.network.run(
            input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=True, **cache
        )
        return hidden_states[:, -1]


@dataclass
class ReadyMaskDecoder(CachedDecoder):
    """Hands full attention a ready 4D mask. transformers would read a 2D one on the host, at every token."""

    def __post_init__(self) -> None:
        self._prepares_mask = model_utils.has_plain_attention(self.network.model)


class PackedDecoder(ReadyMaskDecoder):
    """The fastest, for a network that packs. Its prefill is packed, and its KV cache grows and shrinks in place."""

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        _, positions = self._padded(prompts)
        packing = self.network.packing(prompts)
        hidden_states, self.cache = self.network.run(**packing.inputs(), use_cache=True)
        places = packing.places.gather(1, positions)
        for index, layer in enumerate(self.cache.layers):
            self.cache.layers[index] = KVCacheLayer(by_rows(layer.keys, places), by_rows(layer.values, places))
        return hidden_states[0, places[:, -1]]

    def keep(self, rows: Tensor) -> None:
        mask = self.mask[rows]
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        padding = mask.shape[1] - int(mask.sum(1).max())
        for layer in self.cache.layers:
            layer.keep(rows, moved, padding)
        self.mask = mask[:, padding:]


@dataclass
class PlainDecoder:
    """The fallback, without a KV cache: the whole sequence runs again for each token, exactly as in training."""

    network: Network

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self.tokens = padded(prompts, torch.long).to(self.network.device)
        self.lengths = self.network.tensor([len(prompt) for prompt in prompts])
        return self._run()

    def decode(self, tokens: Tensor) -> Tensor:
        self.tokens = F.pad(self.tokens, (0, 1)).scatter(1, self.lengths[:, None], tokens[:, None])
        self.lengths = self.lengths + 1
        return self._run()

    def keep(self, rows: Tensor) -> None:
        self.tokens = self.tokens[rows]
        self.lengths = self.lengths[rows]

    def _run(self) -> Tensor:
        rows = torch.arange(len(self.tokens), device=self.tokens.device)
        return self.network.hidden_states(self.tokens)[rows, self.lengths - 1]


Decoder = CachedDecoder | PlainDecoder
