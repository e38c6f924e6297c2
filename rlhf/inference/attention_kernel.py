"""A Triton kernel for one decode step's attention over the paged KV cache.

torch 2.11 has no attention that takes a page table. Gathering the pages for it moves each key and value three times,
and pads every row to the longest. With long rows, that traffic is most of a step.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.inference.kv_cache import KVCache
from rlhf.inference.paged_attention import CachedPass, Layer, newest_slots

SMALLEST_TILE = 16  # tl.dot takes no shorter side
TILE_BYTES = 2**14  # of keys, and again of values, which a program reads at a time


class KernelDecodePass(CachedPass):
    """`DecodePass` in one kernel, which copies nothing and reads no padding."""

    def __init__(self, cache: KVCache, table: Tensor, positions: Tensor) -> None:
        super().__init__(cache, newest_slots(table, positions))
        self._table = table
        self._positions = positions

    def _read(self, layer: Layer, query: Tensor, cache: Tensor) -> Tensor:
        return decode_attention(layer, query, cache, self._table, self._positions)


def decode_attention(layer: Layer, query: Tensor, cache: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    """Queries [B, heads, D], a layer's cache [slots, width], slots [B, L] and positions [B] → [B, heads × D]."""
    rows, heads, width = query.shape
    if cache.shape[1] != 2 * layer.key_heads * width:
        raise NotImplementedError("its keys and values differ in width")
    query = query if query.stride(2) == 1 else query.contiguous()
    output = torch.empty(rows, heads * width, dtype=query.dtype, device=query.device)
    strides = (query.stride(0), query.stride(1), table.stride(0))
    constants = kernel_constants(layer, heads, width, query.dtype)
    kernel[(rows, layer.key_heads)](query, cache, table, positions, output, *strides, layer.scale, **constants)
    return output


def kernel_constants(layer: Layer, heads: int, width: int, dtype: torch.dtype) -> dict[str, Any]:
    group = heads // layer.key_heads
    width_tile = max(triton.next_power_of_2(width), SMALLEST_TILE)
    return {
        "KEY_HEADS": layer.key_heads,
        "GROUP": group,
        "WIDTH": width,
        "WINDOW": layer.window or 0,
        "SOFTCAP": float(layer.softcap or 0),
        "GROUP_TILE": max(triton.next_power_of_2(group), SMALLEST_TILE),
        "WIDTH_TILE": width_tile,
        "TOKEN_TILE": min(max(TILE_BYTES // (width_tile * dtype.itemsize), SMALLEST_TILE), 128),
        "PRECISION": "ieee" if dtype == torch.float32 else "tf32",  # only fp32 operands are affected by it
    }


@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    query,
    cache,
    table,
    positions,
    output,
    query_row_stride,
    query_head_stride,
    table_stride,
    scale,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program for each row and key head, with the online softmax of Milakov and Gimelshein 2018."""
    row = tl.program_id(0)
    key_head = tl.program_id(1)
    members = tl.arange(0, GROUP_TILE)[:, None]  # of the group of query heads that share this key head
    heads = key_head * GROUP + members
    columns = tl.arange(0, WIDTH_TILE)[None, :]
    is_query = (members < GROUP) & (columns < WIDTH)
    queries = tl.load(query + row * query_row_stride + heads * query_head_stride + columns, is_query, other=0.0)

    end = tl.load(positions + row).to(tl.int32) + 1
    start = tl.maximum(end - WINDOW, 0) if WINDOW else end * 0
    largest = tl.full([GROUP_TILE], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_TILE], tl.float32)
    weighted = tl.zeros([GROUP_TILE, WIDTH_TILE], tl.float32)
    while start < end:
        tokens = start + tl.arange(0, TOKEN_TILE)
        is_seen = tokens < end
        slots = tl.load(table + row * table_stride + tokens, is_seen, other=0)
        addresses = cache + (slots[:, None] * (2 * KEY_HEADS) + key_head) * WIDTH + columns
        is_stored = is_seen[:, None] & (columns < WIDTH)
        keys = tl.load(addresses, is_stored, other=0.0)
        values = tl.load(addresses + KEY_HEADS * WIDTH, is_stored, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh, which Triton lacks
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        decay = tl.exp(largest - new_largest)
        weights = tl.exp(scores - new_largest[:, None])
        total = total * decay + tl.sum(weights, 1)
        weighted = weighted * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision=PRECISION)
        largest = new_largest
        start += TOKEN_TILE

    attended = (weighted / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + (row * KEY_HEADS * GROUP + heads) * WIDTH + columns, attended, is_query)
