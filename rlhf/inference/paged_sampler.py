"""The paged sampler batches continuously: between any two reads by the host, rows may leave and others join."""

from collections.abc import Iterator, Sequence

from rlhf.chat.completions import CompletionDecoder
from rlhf.inference.decode_step import DecodeStep, bucket
from rlhf.inference.engine import Request
from rlhf.inference.inference_model import InferenceModel
from rlhf.inference.kv_cache import KVCache
from rlhf.inference.paged_attention import PrefillPass
from rlhf.inference.row import Row
from rlhf.inference.sampler import Sampler
from rlhf.inference.scheduler import Prefill, Scheduler
from rlhf.runtime.budgets import MicroBatchSize


class PagedSampler(Sampler):
    def __init__(
        self, model: InferenceModel, detokenizer: CompletionDecoder, budget: int, micro_batch: MicroBatchSize
    ) -> None:
        super().__init__(model, detokenizer, budget)
        self._micro_batch = micro_batch
        self.cache = KVCache(model.survey.widths, model.weights.compute, model.source.device)
        self.scheduler = Scheduler(self._slot_limit, self.footprint.logits / self.cache.slot_bytes)
        self.decode_step = DecodeStep(model, self.cache)
        self._usual_capacity = 0  # for CUDA graphs, the cache has the same size in every rollout
        self._may_have_moved = True  # whether the weights or the cache have been allocated since the last step

    @property
    def _slot_limit(self) -> int:
        return self.budget // self.cache.slot_bytes

    def submit(self, request: Request) -> None:
        self.scheduler.add(Row(request, request.seed))

    def abort(self, id: int) -> None:
        super().abort(id)
        self.scheduler.abort(id)

    def release(self) -> None:
        super().release()
        self.cache.release()

    def close(self) -> None:
        super().close()
        self.decode_step.drop_graphs()

    def shrink(self) -> bool:
        self._most_bytes = max(self._most_bytes, self._usual_capacity * self.cache.slot_bytes)
        self._usual_capacity = 0
        self.decode_step.drop_graphs()
        return super().shrink()

    def _current_need(self) -> tuple[int, int]:
        rows = len(self.scheduler.running)
        return rows, self.scheduler.reserved() * self.cache.slot_bytes + rows * self.footprint.logits

    def _restart(self) -> None:
        self.scheduler.restart()
        self._may_have_moved = True

    def _decode(self) -> bool:
        scheduler = self.scheduler
        scheduler.limit = self._slot_limit
        prefills = scheduler.schedule(self.profile.steps_per_sync)
        if not scheduler.running:
            return True
        self._grow_cache()
        self._micro_batch.shrinking(lambda: self._prefill(prefills))
        rows = sorted(scheduler.running, key=lambda row: -len(row.slots))
        steps = min(self.profile.steps_per_sync, max(row.remaining for row in rows))
        self._record(rows, self.decode_step.run(rows, steps))
        for row in [row for row in scheduler.running if row.finish_reason]:
            scheduler.finish(row)
        return True

    def _prefill(self, prefills: Sequence[Prefill]) -> None:
        for chunk in _chunks(prefills, self._micro_batch.tokens):
            attention = PrefillPass(self.cache, chunk, self.profile.gathered_tokens, self.model.source.device)
            self.model.run(attention.tokens[None], attention.positions[None], attention)

    def _grow_cache(self) -> None:
        """The cache is allocated for the rows at hand, and at least doubles when it must grow, up to the budget."""
        scheduler = self.scheduler
        if scheduler.allocator.high_water > self.cache.capacity:
            wanted = max(scheduler.reserved(), 2 * self.cache.capacity)
            if self.profile.graphs and wanted <= self._usual_capacity:
                wanted = self._usual_capacity
            elif self.profile.graphs:  # with room to spare, since a larger cache means new graphs
                wanted = self._usual_capacity = min(bucket(wanted + wanted // 4, 1), scheduler.limit)
            lone_row = scheduler.reserved() if len(scheduler.running) == 1 else 0  # it may exceed the budget
            self.cache.grow(max(min(wanted, scheduler.limit), lone_row, scheduler.allocator.high_water))
            self._may_have_moved = True
        if self._may_have_moved and self.profile.graphs:
            self.decode_step.drop_graphs_if_moved()
            self._may_have_moved = False


def _chunks(prefills: Sequence[Prefill], size: int) -> Iterator[list[Prefill]]:
    """The prefills in order, `size` tokens at a time. A long one is split."""
    chunk: list[Prefill] = []
    room = size
    for prefill in prefills:
        done = 0
        while tokens := prefill.tokens[done : done + room]:
            done += len(tokens)
            room -= len(tokens)
            chunk.append(Prefill(tokens, prefill.slots[: prefill.start + done]))
            if not room:
                yield chunk
                chunk = []
                room = size
    if chunk:
        yield chunk
