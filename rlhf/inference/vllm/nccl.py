"""Whole weights go from the main process's GPU to the servers' through vLLM's NCCL transfer, a block at a time."""

import logging
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor

from rlhf.errors import TrainingError, brief
from rlhf.inference.vllm.api import SECONDS_TO_ANSWER, Outage, Refusal, Server, Silence
from rlhf.inference.vllm.weight_files import Published
from rlhf.inference.vllm.weight_loader import WeightLoader
from rlhf.utils.hosts import is_this_machine

log = logging.getLogger(__name__)

Start = Callable[[Coroutine[Any, Any, Any]], Future[Any]]  # runs a call of a server's route on the engine's event loop


class Group:
    """A NCCL group of this process, as rank 0, and the workers of one server."""

    def __init__(self, server: Server, start: Start) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init
        from vllm.utils.network_utils import get_ip, get_open_port

        address = "127.0.0.1" if is_this_machine(urlsplit(server.url).hostname or "") else get_ip()
        port = get_open_port()
        size = 1 + start(server.world_size()).result()
        joining = start(server.join_group(address, port, size))
        self._communicator = trainer_init({"master_address": address, "master_port": port, "world_size": size})
        joining.result()
        # A broadcast to a server that has died never ends, and must not hold up the stream that saves the run.
        self._stream = torch.cuda.Stream() if torch.cuda.is_available() else None

    def broadcast(self, tensors: Iterable[Tensor], received: Future[None]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        for tensor in tensors:
            self._communicator.broadcast(tensor, src=0, stream=self._stream)
        received.result()
        if self._stream:
            self._stream.synchronize()

    def close(self) -> None:
        self._communicator.destroy()


class NcclSender:
    """Gathering the weights is collective, so a server that has failed gets them only with the next update."""

    def __init__(self, loader: WeightLoader, start: Start) -> None:
        self._loader = loader
        self._start = start
        self._groups: dict[Server, Group] = {}

    def send(self, blocks: Iterable[dict[str, Tensor]], published: Published, servers: Sequence[Server]) -> None:
        for server in servers:
            with self._dropping_on_outage(server):
                if not self._start(server.is_healthy(SECONDS_TO_ANSWER)).result():
                    raise Silence("does not answer")
                if server in self._groups and not self._has_had_ours(server, published):
                    self._groups.pop(server).close()  # it has been started anew, and is in no group
                if server not in self._groups:
                    self._start(self._loader.vet(server)).result()
                    self._groups[server] = Group(server, self._start)
                self._start(server.start_update()).result()
        for block in blocks:
            tensors = {name: tensor.contiguous() for name, tensor in block.items()}
            for server, group in list(self._groups.items()):
                with self._dropping_on_outage(server):
                    group.broadcast(tensors.values(), self._start(server.receive(tensors)))
            block.clear()
            tensors.clear()
        for server in list(self._groups):
            with self._dropping_on_outage(server):
                self._start(server.finish_update(published)).result()

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()

    def _has_had_ours(self, server: Server, published: Published) -> bool:
        found = self._start(server.whole_weights(self._loader.timeout)).result()
        return found is not None and found.folder == published.folder

    @contextmanager
    def _dropping_on_outage(self, server: Server) -> Iterator[None]:
        try:
            yield
        except (Outage, RuntimeError) as error:
            if server in self._groups:
                self._groups.pop(server).close()
            is_nccls = isinstance(error, Refusal | RuntimeError)
            if is_nccls and self._start(server.is_healthy(SECONDS_TO_ANSWER)).result():
                raise TrainingError(
                    f"NCCL cannot send the weights to {server.name} ({brief(error)}). Set vllm.transfer to 'files'."
                ) from error
            log.warning(f"The server {server.name} has missed an update ({brief(error)}), and waits for the next.")
