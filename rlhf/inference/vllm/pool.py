"""The pool spreads requests over the servers, keeps their weights up to date, and works around any that fail.

A request is sent only to a server that is known to have the newest weights, and one that fails is sent again. So an
outage never reaches an episode. All of this runs on one event loop.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from rlhf.errors import TrainingError
from rlhf.inference.engine import Completion, Request
from rlhf.inference.vllm.api import Outage, Server, Silence
from rlhf.inference.vllm.weight_files import Published
from rlhf.inference.vllm.weight_loader import WeightLoader

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 512  # of one process. Each takes one of what may be only 1,024 file descriptors
POLL_SECONDS = 1.0
LOADING_POLL_SECONDS = 0.03  # while another process is giving the server its weights
SECONDS_TO_CLOSE = 20.0


@dataclass(eq=False)
class Member:
    server: Server
    problem: str | None  # why it is left out, if it is
    weights: Published | None = None  # the newest that it is known to have
    waiting: dict[int, Request] = field(default_factory=dict)
    running: dict[int, tuple[Request, asyncio.Task[None]]] = field(default_factory=dict)
    last_progress: float = 0.0
    tokens_processed: float | None = None
    has_counters: bool = True
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    visiting: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)


class ServerPool:
    """`completed` and `error` are for other threads to read. `obituary` says when no server can come back."""

    def __init__(
        self, members: Sequence[Member], loader: WeightLoader, timeout: float, obituary: Callable[[], str | None]
    ) -> None:
        self.members = members
        self.completed: SimpleQueue[tuple[Request, Completion]] = SimpleQueue()
        self.error: Exception | None = None
        self._loader = loader
        self._timeout = timeout
        self._patience = timeout / 10  # with one server
        self._poll_seconds = min(POLL_SECONDS, self._patience / 4)
        self._obituary = obituary
        self._wanted: Published | None = None
        self._homes: dict[int, Member] = {}  # by group
        self._last_progress = 0.0
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [asyncio.create_task(work) for work in (self._supervise(), *map(self._watch, self.members))]

    def submit(self, request: Request) -> None:
        if not any(member.load for member in self.members):
            self._last_progress = time.monotonic()
        self._place(request)

    def abort(self, id: int) -> None:
        for member in self.members:
            member.waiting.pop(id, None)
            if id in member.running:
                member.running.pop(id)[1].cancel()
                self._send(member)

    def publish(self, weights: Published) -> None:
        self._wanted = weights
        self.forget_groups()
        for member in self.members:
            member.has_news.set()

    def forget_groups(self) -> None:
        self._homes = {}

    async def close(self, servers_stay: bool) -> None:
        """A server that stays must not be left half-way through an update, or with adapters whose files are gone."""
        for member in self.members:
            member.waiting = {}
            self._evict(member)
        if servers_stay:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(SECONDS_TO_CLOSE, self._patience)):
                    await asyncio.gather(*map(self._leave, self.members), return_exceptions=True)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _leave(self, member: Member) -> None:
        if not member.problem and await member.server.is_healthy(self._poll_seconds):
            await member.visiting.acquire()
            await self._loader.unload_adapters(member.server, kept_from=None)

    # Requests

    def _is_ready(self, member: Member) -> bool:
        return not member.problem and member.weights is not None and member.weights == self._wanted

    def _place(self, request: Request) -> None:
        """A group stays on one server, whose prefix cache has its prompt and its earlier turns."""
        candidates = [member for member in self.members if not member.problem] or self.members
        member = next((member for member in candidates if member.server.name == request.server), None)
        member = member or (None if request.group is None else self._homes.get(request.group))
        if member is None or member not in candidates:
            member = min(candidates, key=lambda member: member.load)
        if request.group is not None:
            self._homes[request.group] = member
        if not member.load:
            member.last_progress = time.monotonic()
        member.waiting[request.id] = request
        self._send(member)

    def _send(self, member: Member) -> None:
        room = max(MOST_CONNECTIONS // len(self.members), 1)
        while member.waiting and len(member.running) < room and self._is_ready(member) and member.weights:
            request = member.waiting.pop(next(iter(member.waiting)))
            member.running[request.id] = request, asyncio.create_task(self._complete(member, request, member.weights))

    async def _complete(self, member: Member, request: Request, weights: Published) -> None:
        try:
            completion = await member.server.generate(request, weights, self._loader.sends_adapters)
        except Outage as outage:
            del member.running[request.id]
            member.waiting[request.id] = request
            self._leave_out(member, str(outage))
        except Exception as error:
            del member.running[request.id]
            self.error = error
        else:
            del member.running[request.id]
            member.last_progress = self._last_progress = time.monotonic()
            self.completed.put((request, completion))
            self._send(member)

    def _evict(self, member: Member) -> None:
        running = member.running
        member.running = {}
        for _, task in running.values():
            task.cancel()
        member.waiting = {id: request for id, (request, _) in running.items()} | member.waiting

    def _leave_out(self, member: Member, problem: str) -> None:
        if not member.problem:
            log.warning(f"The server {member.server.name} {problem}. It is left out until it works again.")
        member.problem = problem
        member.weights = None
        self._move_stranded_requests()

    def _move_stranded_requests(self) -> None:
        if not all(member.problem for member in self.members):
            for member in self.members:
                while member.problem and member.waiting:
                    self._place(member.waiting.pop(next(iter(member.waiting))))

    # Servers

    async def _watch(self, member: Member) -> None:
        while True:
            is_loading = self._wanted and not member.problem and not self._is_ready(member)
            with suppress(TimeoutError):
                async with asyncio.timeout(LOADING_POLL_SECONDS if is_loading else self._poll_seconds):
                    await member.has_news.wait()
            member.has_news.clear()
            try:
                async with member.visiting:
                    if self._wanted:
                        await self._visit(member, self._wanted)
            except Silence:
                pass  # loading weights takes time. `_supervise` decides how much
            except Outage as outage:
                self._evict(member)
                self._leave_out(member, str(outage))
            except Exception as error:
                member.problem = "cannot serve this run"
                self.error = error

    async def _visit(self, member: Member, wanted: Published) -> None:
        server = member.server
        if member.problem:  # it may have been started anew, and in another way
            await self._loader.vet(server)
        if not await self._loader.holds(server, wanted):
            if member.weights == wanted:
                raise Outage("has lost the run's weights")
            if not await self._loader.load(server, wanted, lambda: wanted == self._wanted):
                return
        if member.problem:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience):
                    await server.generate(Request(0, [0], 1), wanted, self._loader.sends_adapters)
                    member.problem = None
                    log.warning(f"The server {server.name} works again.")
        if member.weights != wanted and not member.problem:
            member.weights = wanted
            member.last_progress = time.monotonic()
            self._move_stranded_requests()
            self._send(member)
        elif member.running and time.monotonic() - member.last_progress > self._poll_seconds:
            await self._look_for_progress(member)

    async def _look_for_progress(self, member: Member) -> None:
        """A long completion may take many minutes, so only the server's counters tell that from a stall."""
        count = await member.server.tokens_processed(self._patience)
        if count is not None and member.tokens_processed not in (None, count):
            member.last_progress = self._last_progress = time.monotonic()
        member.has_counters = count is not None
        member.tokens_processed = count

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(self._poll_seconds)
            now = time.monotonic()
            for member in self.members:
                has_work = member.running or (member.waiting and not member.problem)
                # One that is still loading is left out only if another can take its requests.
                can_retry = any(map(self._is_ready, self.members))
                patience = self._patience if member.has_counters else self._timeout / 2
                if has_work and can_retry and now - member.last_progress > patience:
                    self._evict(member)
                    self._leave_out(member, f"has given no token for {patience:g} s")
            if not any(member.load for member in self.members):
                continue
            if obituary := self._obituary():
                self.error = TrainingError(obituary)
            elif now - self._last_progress > self._timeout:
                self._last_progress = now
                states = "; ".join(f"{m.server.name} {m.problem or 'has not taken the weights'}" for m in self.members)
                self.error = TrainingError(
                    f"No vLLM server has worked for {self._timeout:g} s (vllm.timeout): {states}. "
                    "Start one, and run the same command again."
                )
