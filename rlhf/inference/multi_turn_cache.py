"""An episode's keys and values between its turns, so that a turn reads only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from rlhf.inference.decoders import ReadyMaskDecoder


@dataclass
class KVCache:
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # keys and values, each [heads, T, width]

    @property
    def length(self) -> int:
        return self.layers[0][0].shape[1] if self.layers else 0

    @property
    def size(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers)


class ResumingDecoder(ReadyMaskDecoder):
    """Its cache keeps every token, also in a sliding-window layer. A recurrent model's state cannot be kept so."""

    def prefill(self, contexts: Sequence[Sequence[int]], kv_caches: Sequence[KVCache] = ()) -> Tensor:
        """Each past is of its context's beginning.

        All rows read as many tokens as the one with the most new ones. The others read some again in place of
        padding, so that no row has a gap in it.
        """
        tokens, positions = self._padded(contexts)
        lengths = [len(context) for context in contexts]
        new = (
            max(length - past.length for length, past in zip(lengths, kv_caches, strict=True))
            if kv_caches
            else max(lengths)
        )
        self.cache, known = DynamicCache(), max(lengths) - new
        for layer, rows in enumerate(zip(*(past.layers for past in kv_caches if known and past.layers), strict=True)):
            counts = [max(length - new, 0) for length in lengths]
            remembered = [row for row, past in enumerate(kv_caches) if past.layers]
            both = []
            for pieces in zip(*rows, strict=True):
                whole = pieces[0].new_zeros(len(contexts), len(pieces[0]), known, pieces[0].shape[2])
                for row, piece in zip(remembered, pieces, strict=True):
                    whole[row, :, known - counts[row] :] = piece[:, : counts[row]]
                both.append(whole)
            self.cache.update(*both, layer)
        return self._run(tokens[:, known:], self.mask, positions[:, known:])

    def past(self, row: int, padding: int, length: int) -> KVCache:
        """Of the first `length` tokens of a row that has so much padding before them."""
        columns = slice(padding, padding + length)
        pairs = ((layer.keys[row, :, columns], layer.values[row, :, columns]) for layer in self.cache.layers)
        return KVCache([(torch.clone(keys), torch.clone(values)) for keys, values in pairs])
