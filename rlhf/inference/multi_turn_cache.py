"""An episode's KV cache is kept between its turns, so that a turn prefills only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from transformers.cache_utils import DynamicCache

from rlhf.inference.decoders import ReadyMaskDecoder


@dataclass
class KVCache:
    tokens: list[int] = field(default_factory=list)
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # keys and values, each [heads, T, width]

    @property
    def size(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers)


class ResumingDecoder(ReadyMaskDecoder):
    """Resumes from kept KV caches. It keeps every token, even in a sliding-window layer, but no recurrent state."""

    def prefill(self, prompts: Sequence[Sequence[int]], kv_caches: Sequence[KVCache] = ()) -> Tensor:
        """Prefill what the KV caches lack. Each cache holds a prefix of its prompt.

        All rows read as many tokens as the one with the most new ones. The others read some cached tokens again in
        place of padding, so that no row has a gap in it.
        """
        tokens, positions = self._padded(prompts)
        cached = {row: kv_cache for row, kv_cache in enumerate(kv_caches) if kv_cache.tokens}
        new_length = max(len(prompt) - len(cached.get(row, KVCache()).tokens) for row, prompt in enumerate(prompts))
        cached_length = tokens.shape[1] - new_length
        self.cache = DynamicCache()
        if cached_length:
            for layer, pair in enumerate(next(iter(cached.values())).layers):
                batched = [part.new_zeros(len(prompts), len(part), cached_length, part.shape[2]) for part in pair]
                for row, kv_cache in cached.items():
                    count = max(len(prompts[row]) - new_length, 0)
                    for target, part in zip(batched, kv_cache.layers[layer], strict=True):
                        target[row, :, cached_length - count :] = part[:, :count]
                self.cache.update(*batched, layer)
        return self._run(tokens[:, cached_length:], self.mask, positions[:, cached_length:])

    def kv_cache(self, row: int, padding: int, tokens: list[int]) -> KVCache:
        """Copy out the KV cache of a row's first `tokens`, which come after `padding` columns."""
        columns = slice(padding, padding + len(tokens))
        layers = self.cache.layers
        return KVCache(
            tokens, [(layer.keys[row, :, columns].clone(), layer.values[row, :, columns].clone()) for layer in layers]
        )
