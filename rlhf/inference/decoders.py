"""A decoder runs the prefill and the decode steps for one wave of the fallback sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.batch import padded
from rlhf.models.network import Network


@dataclass
class CachedDecoder:
    """Uses the model's own KV cache, with prompts padded on the left. Both decoders have its three public methods."""

    network: Network
    cache: Any = None

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Read the prompts. Returns the hidden state after each [B, H]."""
        device = self.network.device
        tokens = padded((prompt[::-1] for prompt in prompts), torch.long).flip(1).to(device)
        self.mask = padded(([1] * len(prompt) for prompt in prompts), torch.long).flip(1).to(device)
        return self._run(tokens, (self.mask.cumsum(1) - 1).clamp(min=0))

    def decode(self, tokens: Tensor) -> Tensor:
        """Append a token [B] to each row. Returns the hidden state after it [B, H]."""
        positions = self.mask.sum(1, keepdim=True)
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self._run(tokens[:, None], positions)

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, in this order. A row may be repeated."""
        self.cache.reorder_cache(rows)  # unlike batch_select_indices, it also works on recurrent layers
        self.mask = self.mask[rows]

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        cache = {self.network.cache_name: self.cache}
        hidden_states, self.cache = self.network.run(
            input_ids=tokens, attention_mask=self.mask, position_ids=positions, use_cache=True, **cache
        )
        return hidden_states[:, -1]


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
