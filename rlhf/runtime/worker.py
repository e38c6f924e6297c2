"""A helper process that answers calls, and never outlives its parent.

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
# These would make it try to join the training processes.
LAUNCHERS_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "ACCELERATE_",
    "TORCHELASTIC_",
)


class Died(Exception):
    pass


class Worker:
    """It runs a copy of `builder`, whose result answers the calls. After a death, a call starts it afresh."""

    def __init__(self, builder: Callable[[], Callable[..., Any]], threads: int) -> None:
        if os.name != "posix":
            raise UsageError("Evaluation workers, and a timeout on a plain function, need Linux or macOS. Unset those.")
        self._builder, self._threads, self._closed, self._lock = builder, threads, False, threading.Lock()
        self._start()

    def _start(self) -> None:
        self._line, theirs = Pipe()
        variables = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHERS_VARIABLES)}
        variables |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a reward prints must not spoil the results
            pass_fds=[theirs.fileno()],
            env=variables | {"OMP_NUM_THREADS": str(self._threads)},
            start_new_session=True,  # Ctrl-C is for the parent, and what a reward starts can be ended with the group
        )
        theirs.close()
        self._built = False
        self._end = weakref.finalize(self, _end, self.process, os.getpid())

    def call(self, *request: Any, timeout: float | None = None) -> Any:
        """After `timeout` seconds it is killed, and TimeoutError is raised."""
        with self._lock:
            if not self._end.alive and not self._closed:
                self._start()
        try:
            if not self._built:
                self._line.send_bytes(cloudpickle.dumps(self._builder))
                self._built = True
            self._line.send_bytes(cloudpickle.dumps(request))
            deadline = time.monotonic() + (timeout or math.inf)
            while not self._line.poll(max(min(POLL_SECONDS, deadline - time.monotonic()), 0)):
                if time.monotonic() >= deadline:
                    self._end()
                    raise TimeoutError
                if self.process.poll() is not None:  # a child of its own may hold the line open
                    raise EOFError
            result, error = cloudpickle.loads(self._line.recv_bytes())
        except TimeoutError:
            raise
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            self._end()
            status = self.process.wait()
            how = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else f"exited with status {status}"
            raise Died(how) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._end()


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # not in a reward's fork of the parent
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _serve(line: Connection) -> None:
    builder: bytes | None = line.recv_bytes()
    while True:
        request = line.recv_bytes()
        try:
            if builder:
                answer, builder = cloudpickle.loads(builder)(), None
            reply = cloudpickle.dumps((answer(*cloudpickle.loads(request)), None))
        except (UsageError, TrainingError) as error:
            reply = cloudpickle.dumps((None, type(error)(str(error))))
        except BaseException as error:
            traceback.print_tb(error.__traceback__)  # its text may hold a secret, which `brief` takes out
            reply = cloudpickle.dumps((None, TrainingError(f"A worker failed with {brief(error)}.")))
        line.send_bytes(reply)


if __name__ == "__main__":
    outlive_the_terminal()
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))
    os.killpg(0, signal.SIGKILL)
