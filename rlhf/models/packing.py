"""Sequence packing joins rows into one sequence, with no padding, and with each shared prefix only once.

Everything in a transformer but attention treats each token alone, so it can run on that sequence. For attention, the
rows are unpacked again. B is rows, T the longest row's tokens, and N the tokens of the sequence.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.batch import padded
from rlhf.utils.row_splitting import common_length


class Packing:
    def __init__(self, rows: Sequence[Sequence[int]], device: torch.device, key_heads: int | None = None) -> None:
        """`key_heads` is the model's number of key-value heads, if it has grouped-query attention."""
        self._key_heads = key_heads
        width = max(map(len, rows))
        tokens: list[int] = []
        origins: list[int] = []
        keys: list[int] = []
        places: list[list[int]] = [[]] * len(rows)
        self._sizes: list[tuple[int, int]] = []  # for each row that adds tokens: how many it adds, and its length
        previous: list[int] = []
        previous_places: list[int] = []
        # In sorted order, each row follows the one with which it shares the longest prefix.
        for row, index in sorted((list(row), index) for index, row in enumerate(rows)):
            shared = common_length(previous, row)
            new = row[shared:]
            places[index] = [*previous_places[:shared], *range(len(tokens), len(tokens) + len(new))]
            if new:
                tokens += new
                origins += range(index * width + shared, index * width + len(row))
                keys += places[index]
                self._sizes.append((len(new), len(row)))
            previous = row
            previous_places = places[index]
        self.tokens = torch.tensor(tokens, device=device)  # [N]
        # [B, T]: the index of each row's tokens in the sequence, and 0 for padding on the right
        self.places = padded(places, torch.long).to(device)
        self._origins = torch.tensor(origins, device=device)  # [N]: each token's index in the flattened rows
        self._keys = torch.tensor(keys, device=device)  # the `places` of the rows in `_sizes`, end to end

    def inputs(self) -> dict[str, Tensor]:
        """The model's arguments. transformers hands a mask of four dimensions to its attention unchanged."""
        everywhere = torch.ones((), dtype=torch.bool, device=self.tokens.device)
        mask = everywhere.expand(1, 1, len(self.tokens), len(self.tokens)).as_subclass(_Mask)
        mask.attend = self._row_by_row if self.tokens.device.type == "cpu" else self._all_at_once
        inputs = {"input_ids": self.tokens[None], "position_ids": self._origins[None] % self.places.shape[1]}
        # transformers rearranges the heads of a single token, which needs no packing anyway.
        return inputs | {"attention_mask": mask if len(self.tokens) > 1 else torch.ones_like(self.places[:1])}

    # In these two methods, each tensor is [1, heads, N, width], as is the result.

    def _all_at_once(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """One padded attention call, since on a GPU the padding costs less than many calls."""
        query, key, value = (by_rows(tensor, self.places) for tensor in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, **options, is_causal=True)
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, self._origins)[None].transpose(1, 2)

    def _row_by_row(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """One attention call for each row, in fp32, since a CPU's backward pass is three times slower in bf16."""
        added, lengths = zip(*self._sizes, strict=True)
        # Rotary queries and keys are fp32. The sampler rounds them, so the same is done here.
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        # Given a mask, transformers repeats each key head for its query heads. Those copies are skipped.
        repeats = key.shape[1] // (self._key_heads or key.shape[1])
        keys, values = (
            part[:, ::repeats].float().index_select(2, self._keys).split(lengths, 2) for part in (key, value)
        )
        options["enable_gqa"] = keys[0].shape[1] != query.shape[1]
        attended = []
        with torch.autocast("cpu", enabled=False):
            for row in zip(query.float().split(added, 2), keys, values, strict=True):
                new = row[0].shape[2]
                length = row[1].shape[2]
                mask = None if new == length else self._causal[-new:, -length:]
                output = F.scaled_dot_product_attention(*row, mask, **options, is_causal=mask is None)
                attended.append(output.transpose(1, 2))
        return torch.cat(attended, dim=1).transpose(1, 2).to(value.dtype)

    @cached_property
    def _causal(self) -> Tensor:
        """The causal mask, whose last rows and columns fit any row that shares a prefix.

        It is additive, because torch would copy a boolean one at each call.
        """
        new, length = map(max, zip(*(size for size in self._sizes if size[0] < size[1]), strict=True))
        return torch.full([new, length], -torch.inf, dtype=torch.float32).triu_(length - new + 1)


def by_rows(packed: Tensor, places: Tensor) -> Tensor:
    """[1, heads, N, width], [B, T] → [B, heads, T, width]"""
    gathered = packed.squeeze(0).transpose(0, 1).index_select(0, places.flatten())
    return gathered.unflatten(0, places.shape).transpose(1, 2)


class _Mask(Tensor):
    """A mask that takes over the attention call that it is given to.

    So the model needs no patching, and activation checkpointing can run a block again.
    """

    attend: Callable[..., Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.scaled_dot_product_attention and kwargs:
            options = {name: value for name, value in kwargs.items() if name not in ("attn_mask", "is_causal")}
            return kwargs["attn_mask"].attend(*args, **options)
        return super().__torch_function__(function, types, args, kwargs)
