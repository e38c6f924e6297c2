"""`VllmEngine` is one training process's client of the run's servers. Only the main process sends them weights."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from queue import Empty
from typing import Any, TypeVar

from rlhf.config.engine import VllmSettings
from rlhf.errors import TrainingError, UsageError
from rlhf.inference.engine import Completion, Engine, PolicyWeights, Request, rounding_error
from rlhf.inference.vllm import weight_files
from rlhf.inference.vllm.api import SECONDS_TO_ANSWER, Description, Outage, Server
from rlhf.inference.vllm.launch import OwnServers
from rlhf.inference.vllm.nccl import NcclSender
from rlhf.inference.vllm.pool import Member, ServerPool
from rlhf.inference.vllm.requirements import Requirements
from rlhf.inference.vllm.weight_files import Published
from rlhf.inference.vllm.weight_loader import WeightLoader

log = logging.getLogger(__name__)

Item = TypeVar("Item")

STEP_SECONDS = 0.02  # how long a step waits for a completion
SECONDS_TO_START = 3600.0  # for a server of our own, which may have to download and compile


class VllmEngine(Engine):
    """Call `connect` before anything else. `resources` are closed with it, and so are `own`, the servers it started."""

    takes_frozen_weights = True  # vLLM replaces all of a model's weights or none
    updates_while_stepping = True

    def __init__(
        self,
        servers: Sequence[Server],
        needs: Requirements,
        settings: VllmSettings,
        folder: Path,
        is_main: bool,
        own: OwnServers | None = None,
    ) -> None:
        self.needs = needs
        self.resources = ExitStack()
        self.descriptions: dict[str, Description] = {}  # of the servers that answered at the start
        self.urls = [server.url for server in servers]
        self.servers = [server.name for server in servers] if is_main else []
        self._settings = settings
        self._is_main = is_main
        self._own = own
        self._loader = WeightLoader(needs, folder, max(settings.timeout / 10, SECONDS_TO_ANSWER), loads=is_main)
        members = [Member(server, "has not answered yet") for server in servers]
        self._pool = ServerPool(members, self._loader, settings.timeout, own.obituary if own else lambda: None)
        self._nccl: NcclSender | None = None
        self._serials = count()
        self._unfinished: dict[int, Request] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rlhf-vllm", daemon=True)
        self._thread.start()

    def connect(self) -> None:
        """It waits for servers of its own to start. Of any others, one must be running, and the rest may join later."""
        deadline = time.monotonic() + SECONDS_TO_START
        while (unanswered := self._vet_unanswered()) and self._own:
            if obituary := self._own.obituary(needs_all=True):
                raise TrainingError(obituary)
            if time.monotonic() > deadline:
                raise TrainingError(f"vLLM has not started within {SECONDS_TO_START:g} s.")
            time.sleep(0.2)
        states = [f"The server {member.server.name} {member.problem}." for member in unanswered]
        if not self.descriptions:
            raise UsageError(f"{' '.join(states)} Start it, and wait until it is ready: {self.needs.command()}")
        for state in states:
            log.warning(f"{state} It is left out until it works.")
        descriptions = self.descriptions.values()
        self.tolerance = max(rounding_error(server.dtype, server.device_type) for server in descriptions)
        self._dtype = max((server.dtype for server in descriptions), key=lambda dtype: dtype.itemsize)
        self._max_tokens = min(server.max_tokens for server in descriptions)
        if self.needs.uses_nccl and all(server.transfer == "nccl" for server in descriptions):
            self._nccl = self.resources.enter_context(closing(NcclSender(self._loader, self._start)))
            self._loader.loads = False
        elif self._settings.transfer == "nccl":
            raise UsageError(f"vllm.transfer is 'nccl', but a server lacks that. Start it with: {self.needs.command()}")
        self._soon(self._pool.start)

    def submit(self, request: Request) -> None:
        if (tokens := len(request.tokens) + request.max_tokens) > self._max_tokens:  # vLLM would cut it in silence
            raise UsageError(
                f"A request may reach {tokens} tokens, and a vLLM server takes {self._max_tokens}. Raise its "
                "--max-model-len, or lower max_prompt_tokens, max_new_tokens or max_episode_tokens."
            )
        self._unfinished[request.id] = own = replace(request)  # a copy tells it from an aborted one with the same id
        self._soon(self._pool.submit, own)

    def step(self) -> list[Completion]:
        pool = self._pool
        if error := pool.error:
            pool.error = None
            raise error
        if self._loop.is_closed():
            raise UsageError("This run's engine is closed, or a later run has taken over its server.")
        completions: list[Completion] = []
        with suppress(Empty):
            while True:
                request, completion = pool.completed.get(timeout=0 if completions else STEP_SECONDS)
                if self._unfinished.get(request.id) is request:
                    del self._unfinished[request.id]
                    completions.append(completion)
        return completions

    def abort(self, id: int) -> None:
        if self._unfinished.pop(id, None):
            self._soon(self._pool.abort, id)

    def update_weights(self, weights: PolicyWeights, version: int) -> None:
        """It does not wait for the servers to load files. Only new requests do."""
        published = Published(self._loader.folder, next(self._serials), version)
        if not self._is_main:
            deque(weights, maxlen=0)
        elif self._nccl:
            self._soon(self._pool.publish, published)  # so that the pause is not taken for a stall
            servers = [member.server for member in self._pool.members]
            self._nccl.send(weight_files.checkpoint_blocks(weights, self._dtype), published, servers)
        else:
            kept = self.needs.versions_in_use + 1 if self._loader.sends_adapters else 1
            weight_files.write(weights, published, self._dtype, kept)
        self._soon(self._pool.publish, published)

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._soon(self._pool.forget_groups)
        yield

    def close(self) -> None:
        if threading.current_thread() is self._thread:  # the garbage collector has found an abandoned trainer
            threading.Thread(target=self.close).start()
            return
        with self.resources:
            if not self._loop.is_closed():
                self._start(self._pool.close(servers_stay=self._own is None)).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    def _vet_unanswered(self) -> list[Member]:
        """Returns those that still have not answered."""
        members = [member for member in self._pool.members if member.problem]
        for member, vetting in [(member, self._start(self._loader.vet(member.server))) for member in members]:
            try:
                self.descriptions[member.server.name] = vetting.result()
                member.problem = None
            except Outage as outage:
                member.problem = str(outage)
        return [member for member in members if member.problem]

    def _start(self, call: Coroutine[Any, Any, Item]) -> Future[Item]:
        return asyncio.run_coroutine_threadsafe(call, self._loop)

    def _soon(self, function: Callable[..., None], *arguments: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function, *arguments)
