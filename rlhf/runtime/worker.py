"""`Worker` is a subprocess that answers calls, and never outlives its parent.

It is a fresh interpreter, which does not run the user's script again. The two talk over a private socket pair.
"""

import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from rlhf.errors import TrainingError, UsageError, brief
from rlhf.runtime.terminal import outlive_the_terminal

POLL_SECONDS = 0.2
# With these variables, a worker would try to join the training ranks.
LAUNCHER_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "ACCELERATE_",
    "TORCHELASTIC_",
)


def environment_without_launcher() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}


class Died(Exception):
    """The worker's process has ended. The message says how."""


class Worker:
    """The subprocess runs a copy of `builder`, whose result handles the calls. After a death, a call restarts it."""

    def __init__(self, builder: Callable[[], Callable[..., Any]], threads: int) -> None:
        if os.name != "posix":
            raise UsageError("Evaluation workers, and a timeout on a plain function, need Linux or macOS. Unset those.")
        self._builder = builder
        self._threads = threads
        self._closed = False
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._connection, child_connection = Pipe()
        environment = environment_without_launcher() | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(child_connection.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a reward prints must not spoil the results
            pass_fds=[child_connection.fileno()],
            env=environment | {"OMP_NUM_THREADS": str(self._threads)},
            start_new_session=True,  # Ctrl-C is for the parent, and what a reward starts can be ended with the group
        )
        child_connection.close()
        self._has_builder = False
        self._kill = weakref.finalize(self, _kill, self.process, os.getpid())

    def call(self, *request: Any, timeout: float | None = None) -> Any:
        """After `timeout` seconds the worker is killed, and TimeoutError is raised."""
        with self._lock:
            if not self._kill.alive and not self._closed:
                self._start()
        try:
            if not self._has_builder:
                self._connection.send_bytes(cloudpickle.dumps(self._builder))
                self._has_builder = True
            self._connection.send_bytes(cloudpickle.dumps(request))
            deadline = time.monotonic() + (timeout or math.inf)
            while not self._connection.poll(max(min(POLL_SECONDS, deadline - time.monotonic()), 0)):
                if time.monotonic() >= deadline:
                    self._kill()
                    raise TimeoutError
                if self.process.poll() is not None:  # a child of its own may hold the connection open
                    raise EOFError
            result, error = cloudpickle.loads(self._connection.recv_bytes())
        except TimeoutError:
            raise
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            self._kill()
            status = self.process.wait()
            if status < 0:
                raise Died(f"was ended by {signal.strsignal(-status)!r}") from None
            raise Died(f"exited with status {status}") from None
        if error:
            raise error
        return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()


def _kill(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # false in a child that a reward has forked
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    builder: bytes | None = connection.recv_bytes()
    while True:
        request = connection.recv_bytes()
        try:
            if builder:
                handler = cloudpickle.loads(builder)()
                builder = None
            reply = cloudpickle.dumps((handler(*cloudpickle.loads(request)), None))
        except (UsageError, TrainingError) as error:
            reply = cloudpickle.dumps((None, type(error)(str(error))))
        except BaseException as error:
            traceback.print_tb(error.__traceback__)  # without its message, which may hold a secret
            reply = cloudpickle.dumps((None, TrainingError(f"A worker failed with {brief(error)}.")))
        connection.send_bytes(reply)


if __name__ == "__main__":
    outlive_the_terminal()
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))
    os.killpg(0, signal.SIGKILL)
