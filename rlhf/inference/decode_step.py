"""One decode step: the model, the softmax, the draw and the check for a stop id, with no read by the host.

On CUDA its shapes are rounded up to a few buckets, and each bucket is captured in a graph when it is first needed.
B is rows, L a row's tokens, H the hidden size and V the vocabulary.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.errors import brief
from rlhf.inference.cuda_graphs import Capture
from rlhf.inference.draw import next_tokens
from rlhf.inference.engine import Cut
from rlhf.inference.inference_model import InferenceModel
from rlhf.inference.kv_cache import KVCache
from rlhf.inference.paged_attention import DecodePass, Pass, slot_table
from rlhf.inference.row import Row
from rlhf.inference.sampler import Drawn
from rlhf.runtime import memory
from rlhf.utils.row_splitting import micro_batches

log = logging.getLogger(__name__)

Key = tuple[int, int, float, Cut]  # a graph's rows, length, temperature and cut

FEWEST_ROWS = 8
SHORTEST_LENGTH = 16


class Inputs(NamedTuple):
    state: Tensor  # [4, B]: each row's newest token, that token's position, the last position it may read, and its seed
    table: Tensor  # [B, L]: each row's slots in the KV cache


class Graph(NamedTuple):
    inputs: Inputs  # the buffers that it reads
    replay: Callable[[], Drawn]


def bucket(size: int, smallest: int) -> int:
    """The next power of two."""
    return max(1 << (size - 1).bit_length(), smallest)


class DecodeStep:
    def __init__(self, model: InferenceModel, cache: KVCache) -> None:
        self._model = model
        self._cache = cache
        self._device = model.source.device
        self._is_stop = torch.zeros(model.source.vocabulary_size, dtype=torch.bool, device=self._device)
        self._stop_ids: frozenset[int] = frozenset()
        self._capture: Capture | None = None
        self._graphs: dict[Key, Graph] = {}
        self._addresses: list[int] = []
        self._hook_ids: list[int] = []
        self._is_vetted = False  # whether a step with those hooks has been captured
        self._uses_graphs = model.paths.graphs
        self.captures = 0

    def drop_graphs_if_moved(self) -> None:
        """Call this whenever the weights or the KV cache have been allocated anew."""
        addresses = self._model.addresses() + [layer.data_ptr() for layer in self._cache.layers.values()]
        hook_ids = self._model.hook_ids()
        if hook_ids != self._hook_ids:
            self._is_vetted = False
            self._uses_graphs = self._model.paths.graphs
        if (addresses, hook_ids) != (self._addresses, self._hook_ids):
            self.drop_graphs()
        self._addresses = addresses
        self._hook_ids = hook_ids

    def drop_graphs(self) -> None:
        self._graphs = {}
        self._capture = None

    def run(self, rows: Sequence[Row], steps: int) -> list[Drawn]:
        """Take so many steps with these rows, which stand longest first. A row that has ended repeats its last step."""
        request = rows[0].request
        self._set_stop_ids(request.stop_ids)
        lengths = [len(row.slots) for row in rows]
        if self._model.profile.graphs:
            lengths = [bucket(max(lengths), SHORTEST_LENGTH)] * bucket(len(rows), FEWEST_ROWS)
        states = [(_newest(row), row.position, row.position + row.remaining - 1, row.seed) for row in rows]
        states += [(0, 0, 0, 0)] * (len(lengths) - len(rows))
        table = slot_table([row.slots for row in rows], len(lengths), max(lengths))
        on_host = Inputs(torch.tensor(states).T.contiguous(), table)
        step = partial(self._step, self._groups(lengths), request.temperature, request.cut)
        key = (len(lengths), max(lengths), request.temperature, request.cut)
        if self._uses_graphs and key not in self._graphs:
            self._try_to_capture(key, step, on_host)
        if not self._uses_graphs:
            inputs = Inputs(*(tensor.to(self._device) for tensor in on_host))
            return [step(inputs) for _ in range(steps)]
        graph = self._graphs[key]
        for buffer, values in zip(graph.inputs, on_host, strict=True):
            buffer.copy_(values)
        return [graph.replay().copy() for _ in range(steps)]

    def _groups(self, lengths: list[int]) -> list[tuple[int, int]]:
        groups = micro_batches(lengths, self._model.profile.gathered_tokens)
        return [(len(group), lengths[group[0]]) for group in groups]

    def _try_to_capture(self, key: Key, step: Callable[[Inputs], Drawn], on_host: Inputs) -> None:
        """The parity check reports a failure of the first capture. A later one is a hook's that was added since."""
        try:
            self._graphs[key] = self._captured(step, on_host)
        except Exception as error:
            if self._is_vetted or not self.captures or memory.is_out_of_memory(error):
                raise
            self._uses_graphs = False
            log.warning(
                f"A hook on the model cannot be captured ({brief(error)}), so sampling runs without CUDA graphs."
            )

    def _captured(self, step: Callable[[Inputs], Drawn], on_host: Inputs) -> Graph:
        """The warm-up runs on rows of padding, so that it changes no row's cache."""
        assert self._model.profile.graphs
        self._capture = self._capture or self._model.profile.graphs()
        inputs = Inputs(*(torch.zeros_like(tensor, device=self._device) for tensor in on_host))
        replay = self._capture(partial(step, inputs), refuses_host_reads=not self._is_vetted)
        self._is_vetted = True
        self.captures += 1
        return Graph(inputs, replay)

    def _set_stop_ids(self, stop_ids: frozenset[int]) -> None:
        if stop_ids != self._stop_ids:
            known = [id for id in stop_ids if 0 <= id < len(self._is_stop)]
            self._is_stop.zero_()[known] = True
            self._stop_ids = stop_ids

    def _step(self, groups: list[tuple[int, int]], temperature: float, cut: Cut, inputs: Inputs) -> Drawn:
        """This is what a graph holds. It advances `inputs` in place."""
        model = self._model
        tokens, positions, last_positions, seeds = inputs.state
        attention: Pass
        if model.paths.kernel:
            from rlhf.inference.attention_kernel import KernelDecodePass  # only CUDA builds of torch bring Triton

            attention = KernelDecodePass(self._cache, inputs.table, positions)
        else:
            attention = DecodePass(self._cache, inputs.table, positions, groups)
        hidden_states = model.run(tokens[:, None], positions[:, None], attention)[:, 0]
        drawn, log_probs = next_tokens(model.head, hidden_states, temperature, seeds, positions, cut)
        goes_on = (positions < last_positions) & ~self._is_stop.index_select(0, drawn)
        tokens.copy_(drawn.where(goes_on, tokens))
        positions += goes_on
        return Drawn(drawn, log_probs, hidden_states)


def _newest(row: Row) -> int:
    return (row.tokens or row.request.tokens)[-1]
