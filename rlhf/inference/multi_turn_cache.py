"""An episode's keys and values between its turns, so that a turn reads only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from rlhf.inference.decoders import ReadyMaskDecoder


@dataclass
class KVCache:
    tokens: list[int] = field(default_factory=list)
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # keys and values, each [heads, T, width]

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def size(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers)


class ResumingDecoder(ReadyMaskDecoder):
    """Its cache keeps every token, also in a sliding-window layer. A recurrent model's state cannot be kept so."""

    def prefill(self, contexts: Sequence[Sequence[int]], kv_caches: Sequence[KVCache] = ()) -> Tensor:
        """Each kv_cache is of its context's beginning.

        All rows read as many tokens as the one with the most new ones. The others read some again in place of
        padding, so that no row has a gap in it.
        """
        tokens, positions = self._padded(contexts)
        lengths = [len(context) for context in contexts]
        new = (
            max(length - kv_cache.length for length, kv_cache in zip(lengths, kv_caches, strict=True))
            if kv_caches
            else max(lengths)
        )
        self.cache, known = DynamicCache(), max(lengths) - new
        for layer, rows in enumerate(
            zip(*(kv_cache.layers for kv_cache in kv_caches if known and kv_cache.layers), strict=True)
        ):
            counts = [max(length - new, 0) for length in lengths]
            remembered = [row for row, kv_cache in enumerate(kv_caches) if kv_cache.layers]
            both = []
            for pieces in zip(*rows, strict=True):
                whole = pieces[0].new_zeros(len(contexts), len(pieces[0]), known, pieces[0].shape[2])
                for row, piece in zip(remembered, pieces, strict=True):
                    whole[row, :, known - counts[row] :] = piece[:, : counts[row]]
                both.append(whole)
            self.cache.update(*both, layer)
        return self._run(tokens[:, known:], self.mask, positions[:, known:])

    def kv_cache(self, row: int, padding: int, tokens: list[int]) -> KVCache:
        """Of these first tokens of a row that has so much padding before them."""
        columns = slice(padding, padding + len(tokens))
        pairs = ((layer.keys[row, :, columns], layer.values[row, :, columns]) for layer in self.cache.layers)
        return KVCache(tokens, [(torch.clone(keys), torch.clone(values)) for keys, values in pairs])
