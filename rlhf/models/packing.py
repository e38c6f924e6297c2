"""Rows as one sequence, with no padding, and with each beginning that rows share only once.

Everything in a transformer but attention treats each token alone, so it can run on that sequence. Attention gets its
rows back. B is rows, T the longest's tokens, and N the tokens of the sequence.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.batch import common_length, padded


class Packing:
    def __init__(self, rows: Sequence[Sequence[int]], device: torch.device, key_heads: int | None = None) -> None:
        """`key_heads` is the model's number, where several of its query heads share one."""
        self._key_heads = key_heads
        rows, width = [list(row) for row in rows], max(map(len, rows))
        tokens: list[int] = []
        origins: list[int] = []
        places: dict[int, list[int]] = {}
        self._sizes: list[tuple[int, int]] = []  # of each row that adds tokens: how many, and its length
        keys: list[int] = []
        order = sorted(range(len(rows)), key=rows.__getitem__)  # so each follows the one with which it shares most
        for before, row in zip([None, *order], order, strict=False):
            known = [] if before is None else places[before][: common_length(rows[before], rows[row])]
            new = rows[row][len(known) :]
            places[row] = [*known, *range(len(tokens), len(tokens) + len(new))]
            if new:
                tokens += new
                origins += range(row * width + len(known), row * width + len(rows[row]))
                keys += places[row]
                self._sizes.append((len(new), len(rows[row])))
        self.tokens = torch.tensor(tokens, device=device)  # [N]
        # [B, T]: where each row's tokens are in the sequence, and 0 for padding on the right
        self.places = padded((places[row] for row in range(len(rows))), torch.long).to(device)
        self._origins = torch.tensor(origins, device=device)  # [N]: where each token is in the flattened rows
        self._keys = torch.tensor(keys, device=device)  # the places of the rows in `_sizes`, end to end

    def inputs(self) -> dict[str, Tensor]:
        """For the model, which hands a mask of four dimensions to its attention as it is."""
        everywhere = torch.ones((), dtype=torch.bool, device=self.tokens.device)
        mask = everywhere.expand(1, 1, len(self.tokens), len(self.tokens)).as_subclass(_Mask)
        mask.attend = self._row_by_row if self.tokens.device.type == "cpu" else self._all_at_once
        inputs = {"input_ids": self.tokens[None], "position_ids": self._origins[None] % self.places.shape[1]}
        # transformers rearranges the heads of a single token, which needs no packing anyway.
        return inputs | {"attention_mask": mask if len(self.tokens) > 1 else torch.ones_like(self.places[:1])}

    # In these two, each tensor is [1, heads, N, width], as is the result.

    def _all_at_once(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """A GPU minds padding less than many calls."""
        query, key, value = (by_rows(tensor, self.places) for tensor in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, **options, is_causal=True)
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, self._origins)[None].transpose(1, 2)

    def _row_by_row(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """In fp32, since a CPU's backward pass of attention takes three times as long in bf16."""
        added, lengths = map(list, zip(*self._sizes, strict=True))
        query, key = query.to(value.dtype), key.to(value.dtype)  # rotary ones are fp32, which the sampler rounds
        repeats = key.shape[1] // (self._key_heads or key.shape[1])  # transformers has made these, as there is a mask
        keys, values = (own[:, ::repeats].float().index_select(2, self._keys).split(lengths, 2) for own in (key, value))
        options["enable_gqa"] = keys[0].shape[1] != query.shape[1]
        attended = []
        with torch.autocast("cpu", enabled=False):
            for row in zip(query.float().split(added, 2), keys, values, strict=True):
                new, length = row[0].shape[2], row[1].shape[2]
                mask = None if new == length else self._causal[-new:, -length:]
                attended.append(F.scaled_dot_product_attention(*row, mask, **options, is_causal=mask is None))
        return torch.cat([own.transpose(1, 2) for own in attended], dim=1).transpose(1, 2).to(value.dtype)

    @cached_property
    def _causal(self) -> Tensor:
        """Its last rows and columns mask any row that shares a beginning. torch would copy a boolean one each time."""
        new, length = map(max, zip(*(size for size in self._sizes if size[0] < size[1]), strict=True))
        return torch.full([new, length], -torch.inf, dtype=torch.float32).triu_(length - new + 1)


def by_rows(packed: Tensor, places: Tensor) -> Tensor:
    """[1, heads, N, width], [B, T] → [B, heads, T, width]"""
    gathered = packed.squeeze(0).transpose(0, 1).index_select(0, places.flatten())
    return gathered.unflatten(0, places.shape).transpose(1, 2)


class _Mask(Tensor):
    """Takes over the attention that it is given to. So the model is left as it is, and a block can be run again."""

    attend: Callable[..., Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.scaled_dot_product_attention and kwargs:
            options = {name: value for name, value in kwargs.items() if name not in ("attn_mask", "is_causal")}
            return kwargs["attn_mask"].attend(*args, **options)
        return super().__torch_function__(function, types, args, kwargs)
