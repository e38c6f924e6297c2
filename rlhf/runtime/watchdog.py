"""This is a side channel between the ranks, so that none waits in a collective for one that will never come.

Each rank has a socket to rank 0, which relays every message to all, in one order. The kernel closes a dead process's
socket, and probes a silent machine's. So, unlike with a heartbeat, a rank that is merely busy never passes for dead.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch
from accelerate.utils import gather_object

from rlhf.errors import TrainingError, brief
from rlhf.runtime.hardware import local_world_size

GRACE_SECONDS = 3.0  # how long a rank has to hit the same exception, or to exit by itself
CONNECT_SECONDS = 60.0
KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # a lost machine shows within 30 s

Links = dict[int, socket.socket]  # by the peer's rank


class Watchdog:
    def __init__(self, rank: int, links: Links) -> None:
        self.rank = rank
        self._links = links
        self.attempts = 0  # calls of `Runtime.attempt`, counted alike on every rank
        self.cancelled = 0  # the last attempt that some rank has cancelled
        self._failures: Counter[int] = Counter()  # by rank. A script may catch an exception and go on
        self._first_to_fail: list[int] = []  # for each round of failures, the rank that reported first
        self._local_failures = 0
        self._dead_ranks: list[int] = []
        self._watchers = 0  # how many `watching` blocks are open
        self._changed = threading.Condition()
        for peer, link in links.items():
            threading.Thread(target=self._listen, args=(peer, link), name="rlhf-watchdog-link", daemon=True).start()
        if links:
            threading.Thread(target=self._exit_if_abandoned, name="rlhf-watchdog", daemon=True).start()
            if hasattr(os, "register_at_fork"):  # a forked child would keep the sockets open after our death
                os.register_at_fork(after_in_child=self._close)

    def cancel(self, attempt: int) -> None:
        self._send("cancelled", attempt)

    def report_failure(self) -> tuple[str | None, bool]:
        """Tells the other ranks of an exception that they cannot know of.

        Returns its true cause, if that is another rank's death, and whether this rank is the one to print it.
        """
        time.sleep(0.2)  # a collective notices a death at the same moment as we do
        with self._changed:
            self._local_failures += 1
            if len(self._first_to_fail) < self._local_failures and self._dead_ranks:
                return self._death_message(), self._is_first_survivor()
            self._send("failed", self.rank)
            was_relayed = self._changed.wait_for(
                lambda: len(self._first_to_fail) >= self._local_failures, GRACE_SECONDS
            )
            return None, not was_relayed or self._first_to_fail[self._local_failures - 1] == self.rank

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap code with collectives in this. If another rank fails or dies while this one stays inside, it exits."""
        self._count_watcher(1)
        try:
            yield
        finally:
            self._count_watcher(-1)

    def _count_watcher(self, change: int) -> None:
        with self._changed:
            self._watchers += change
            self._changed.notify_all()

    def _exit_if_abandoned(self) -> None:
        def another_failed() -> bool:
            return len(self._first_to_fail) > self._local_failures

        def abandoned() -> bool:
            return self._watchers > 0 and (another_failed() or bool(self._dead_ranks))

        with self._changed:
            while True:
                self._changed.wait_for(abandoned)
                if not self._changed.wait_for(lambda: not abandoned(), GRACE_SECONDS):
                    break
            if not another_failed() and self._is_first_survivor():
                print(f"error: {self._death_message()}", file=sys.stderr, flush=True)
            else:
                time.sleep(1)  # the launcher kills every rank when one exits, and another has yet to print
            os._exit(1)  # no exception can reach a thread that waits in NCCL

    def _death_message(self) -> str:
        return (
            f"Process {self._dead_ranks[0]} has ended in the middle of the run. If it printed no error, it was killed, "
            "perhaps for lack of memory. The same command goes on from the last checkpoint."
        )

    def _is_first_survivor(self) -> bool:
        return self.rank == (1 if self._dead_ranks[0] == 0 else 0)

    def _send(self, kind: str, number: int) -> None:
        with self._changed:
            for link in self._links.values():
                with suppress(OSError):  # its listener reports that it is gone
                    link.sendall(json.dumps([kind, number]).encode() + b"\n")
            if self.rank == 0:
                self._record(kind, number)

    def _listen(self, peer: int, link: socket.socket) -> None:
        handle = self._send if self.rank == 0 else self._record
        with suppress(OSError, ValueError):
            for line in link.makefile("rb"):
                handle(*json.loads(line))
        handle("gone", peer)

    def _record(self, kind: str, number: int) -> None:
        with self._changed:
            if kind == "cancelled":
                self.cancelled = max(self.cancelled, number)
            elif kind == "gone":
                self._dead_ranks.append(number)
            else:
                self._failures[number] += 1
                if self._failures[number] > len(self._first_to_fail):
                    self._first_to_fail.append(number)
            self._changed.notify_all()

    def _close(self) -> None:
        while self._links:
            os.close(self._links.popitem()[1].detach())


@cache
def watchdog() -> Watchdog:
    """Returns the process's one watchdog. The first call is collective, since it connects the ranks."""
    rank = torch.distributed.get_rank()
    size = torch.distributed.get_world_size()
    one_machine = local_world_size() == size
    try:
        links = _accept(size, one_machine) if rank == 0 else _connect(rank, one_machine)
    except OSError as error:
        raise TrainingError(
            f"Process {rank} could not connect to the others ({brief(error)}). "
            "Every machine must reach the first, at its --main_process_ip, on any port."
        ) from error
    for link in links.values():
        link.settimeout(None)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in KEEP_ALIVE.items():
            if hasattr(socket, option):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return Watchdog(rank, links)


def _accept(size: int, one_machine: bool) -> Links:
    """Runs on rank 0. The port is open only until every rank has connected, each with its own password."""
    dual_stack = not one_machine and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack else socket.AF_INET
    host = "127.0.0.1" if one_machine else ""
    passwords = [secrets.token_bytes(16) for _ in range(size)]
    links: Links = {}
    with socket.create_server((host, 0), family=family, backlog=size, dualstack_ipv6=dual_stack) as server:
        server.settimeout(CONNECT_SECONDS)
        gather_object([(server.getsockname()[1], passwords)])
        while len(links) < size - 1:
            link, _ = server.accept()
            link.settimeout(GRACE_SECONDS)
            try:
                links[passwords.index(link.recv(16))] = link
            except (OSError, ValueError):
                link.close()
    return links


def _connect(rank: int, one_machine: bool) -> Links:
    port, passwords = gather_object([None])[0]
    link = socket.create_connection(("127.0.0.1" if one_machine else os.environ["MASTER_ADDR"], port), CONNECT_SECONDS)
    link.sendall(passwords[rank])
    return {0: link}
