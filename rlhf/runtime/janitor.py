"""The janitor is a process that cleans up after its parent, even if that is killed.

It is run as a script that imports only the standard library, so that it starts at once and takes little memory.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.2
SECONDS_TO_EXIT = 3.0  # for a process group to free its shared memory, before it is killed


class Janitor:
    """Ends the process groups that these children lead, and deletes the folder."""

    def __init__(self, folder: Path, children: Sequence[subprocess.Popen[bytes]]) -> None:
        self._folder = folder
        self._children = children
        self._owner = os.getpid()
        arguments = [self._owner, folder, *(child.pid for child in children)]
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a signal to the run's whole group must not reach it
        )

    def clean_up_now(self) -> None:
        if os.getpid() != self._owner:  # a child that a reward has forked is exiting
            return
        _clean_up(self._folder, [child.pid for child in self._children], lambda: all(map(ending_of, self._children)))
        self._process.kill()
        for process in (self._process, *self._children):
            process.wait()


def ending_of(child: subprocess.Popen[bytes]) -> str | None:
    """How it has ended, if it has. Unlike `poll`, this leaves it unreaped, so that its group's id stays its own."""
    result = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if result is None:
        return None
    is_exit = result.si_code == os.CLD_EXITED
    return f"has exited with status {result.si_status}" if is_exit else f"was ended by signal {result.si_status}"


def _signal_groups(groups: Sequence[int], signum: int) -> bool:
    """Returns whether any of them exists."""
    exists = False
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signum)
            exists = True
    return exists


def _clean_up(folder: Path, groups: Sequence[int], have_exited: Callable[[], bool]) -> None:
    _signal_groups(groups, signal.SIGTERM)
    deadline = time.monotonic() + SECONDS_TO_EXIT
    while not have_exited() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 4)
    _signal_groups(groups, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


def _main(parent: int, folder: Path, groups: Sequence[int]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of a job
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    _clean_up(folder, groups, lambda: not _signal_groups(groups, 0))


if __name__ == "__main__":
    _main(int(sys.argv[1]), Path(sys.argv[2]), list(map(int, sys.argv[3:])))
