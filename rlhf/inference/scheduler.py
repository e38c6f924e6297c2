"""Continuous batching: the scheduler decides which rows run, and which slots of the KV cache they hold.

It touches no tensor and no clock. So the same requests, submitted between the same steps, get the same batches.
"""

from collections import deque
from typing import NamedTuple

from rlhf.inference.device_profile import MAX_ROWS
from rlhf.inference.kv_cache import NO_SLOTS, SlotAllocator, Slots
from rlhf.inference.row import Row
from rlhf.utils.row_splitting import common_length

# A row is admitted if the running rows have room for this many more tokens each. Rows with a lower limit are never
# preempted. Reserving all of a higher one would idle most of the cache, since few completions reach it.
LOOKAHEAD = 512
# A prefill reads all the weights, however few its tokens. So rows that arrive one by one wait for the next few steps.
STEPS_BETWEEN_PREFILLS = 4
LAST_PROMPT = None  # the key of the prefix that a group's next row, or a row with the same system prompt, will share


class Prefix(NamedTuple):
    """Tokens whose keys and values are in the cache, or will be after the prefills that are already scheduled."""

    tokens: list[int]
    slots: Slots


class Prefill(NamedTuple):
    """Tokens for the model to read. `slots` covers these and all the tokens before them."""

    tokens: list[int]
    slots: Slots

    @property
    def start(self) -> int:
        return len(self.slots) - len(self.tokens)


class Scheduler:
    def __init__(self, limit: int, row_cost: float) -> None:
        """`limit` is the memory, in slots. `row_cost` is what a running row needs for its logits, in slots too."""
        self.limit = limit
        self.row_cost = row_cost
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []
        self.allocator = SlotAllocator()
        self._kept: dict[int | None, Prefix] = {}  # oldest first: ended turns by their request's id, and LAST_PROMPT
        self._steps_to_wait = 0  # before more rows are admitted

    def add(self, row: Row) -> None:
        """An episode's next turn goes first, since its cache takes up memory while it waits."""
        if row.request.id in self._kept:
            self.waiting.appendleft(row)
        else:
            self.waiting.append(row)

    def abort(self, id: int) -> None:
        self._drop(id)
        for row in [row for row in self.running if row.request.id == id]:
            self._remove(row)
        self.waiting = deque(row for row in self.waiting if row.request.id != id)

    def finish(self, row: Row) -> None:
        if row.request.may_continue:
            self._keep(row.request.id, row)
        self._remove(row)

    def restart(self) -> None:
        """Forget the whole cache. The running rows keep their tokens, and are prefilled again."""
        self.waiting.extendleft(reversed(self.running))
        self.running = []
        self.allocator = SlotAllocator()
        self._kept = {}
        self._steps_to_wait = 0

    def schedule(self, steps: int) -> list[Prefill]:
        """Give every running row slots for so many decode steps. Returns the prefills that must come first."""
        self._preempt(steps)
        prefills = self._admit() if self._steps_to_wait <= 0 or not self.running else []
        self._steps_to_wait = (STEPS_BETWEEN_PREFILLS if prefills else self._steps_to_wait) - steps
        for row in self.running:
            row.slots = self.allocator.extended(row.slots, row.position + min(steps, row.remaining))
        return prefills

    def reserved(self, steps: int = LOOKAHEAD) -> int:
        """The slots that will be in use after so many more decode steps, if no row stops early."""
        growth = (row.position + min(steps, row.remaining) - len(row.slots) for row in self.running)
        return self.allocator.used + sum(growth)

    def _preempt(self, steps: int) -> None:
        """If the cache is about to overflow, the newest rows wait again. A row that runs alone may exceed the limit."""
        while self.reserved(steps) + self.row_cost * len(self.running) > self.limit:
            if self._kept:
                self._drop(next(iter(self._kept)))
            elif len(self.running) > 1:
                self.waiting.appendleft(self.running[-1])
                self._remove(self.running[-1])
            else:
                break

    def _admit(self) -> list[Prefill]:
        prefills = []
        promised = self.reserved() - self.allocator.used + self.row_cost * len(self.running)
        while self.waiting and len(self.running) < MAX_ROWS:
            row = self.waiting[0]
            if self.running and not row.can_share_a_step(self.running[0]):
                break
            prompt = row.context[:-1]  # the first decode step reads the last token
            cached = self._cached_slots(row, prompt)
            growth = min(LOOKAHEAD, row.remaining) + self.row_cost
            if self.allocator.used + promised + len(prompt) - len(cached) + growth > self.limit:
                if self._evict(row.request.id):
                    continue
                if self.running:
                    break
            promised += growth
            row.slots = self.allocator.extended(self.allocator.shared(cached), len(prompt))
            if len(cached) < len(prompt):
                prefills.append(Prefill(prompt[len(cached) :], row.slots))
            self._drop(row.request.id)
            self._keep(LAST_PROMPT, row)
            self.running.append(self.waiting.popleft())
        return prefills

    def _cached_slots(self, row: Row, prompt: list[int]) -> Slots:
        """The slots of the longest beginning that the row's last turn, the last prompt or a sibling holds."""
        prefixes = [self._kept[key] for key in (row.request.id, LAST_PROMPT) if key in self._kept]
        if sibling := next((other for other in self.running if other.request.tokens == row.request.tokens), None):
            prefixes.append(Prefix(row.request.tokens[:-1], sibling.slots))
        matches = (prefix.slots[: common_length(prefix.tokens, prompt)] for prefix in prefixes)
        return max(matches, key=len, default=NO_SLOTS)

    def _evict(self, for_id: int) -> bool:
        """Drop another episode's ended turn, if those fill over half of the cache or nothing else can make room."""
        turns = {id: len(prefix.slots) for id, prefix in self._kept.items() if id not in (for_id, LAST_PROMPT)}
        if not turns or (self.running and sum(turns.values()) <= self.limit / 2):
            return False
        self._drop(next(iter(turns)))
        return True

    def _keep(self, key: int | None, row: Row) -> None:
        self._drop(key)
        self._kept[key] = Prefix(row.context[:-1], self.allocator.shared(row.slots[: row.position]))

    def _drop(self, key: int | None) -> None:
        if prefix := self._kept.pop(key, None):
            self.allocator.release(prefix.slots)

    def _remove(self, row: Row) -> None:
        self.running.remove(row)
        self.allocator.release(row.slots)
        row.slots = NO_SLOTS
