"""A second Ctrl-C or SIGTERM ends the process, whatever it is doing.

Python's handlers do not run while native code does, or while another thread holds the GIL, as a runaway regular
expression does. But Python also writes each signal's number to a pipe, at once. So this file, run as a small process
of its own, reads that pipe, and kills a parent that has not ended by itself. It imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
import time

STOPPING = (signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 0.3  # one request may arrive twice: the `timeout` command signals both its child and its group
GRACE_SECONDS = 1.0  # how long the parent has to exit by itself


class StopRequests:
    """`relayed` is for a process whose launcher may follow the terminal's SIGINT with a SIGTERM of its own."""

    def __init__(self, relayed: bool) -> None:
        self.relayed = relayed
        self._first_seen: dict[int | None, float] = {}

    def is_repeated(self, signum: int) -> bool:
        """Notes a signal, and says whether it is a second request to stop."""
        if signum not in STOPPING:
            return False
        now = time.monotonic()
        return now - self._first_seen.setdefault(signum if self.relayed else None, now) > ECHO_SECONDS


class SignalWatchdog:
    """Starts the process that reads the signals' pipe. Create and close it on the main thread."""

    def __init__(self, relayed: bool) -> None:
        self._owner_pid = os.getpid()
        read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._write_fd, False)
        command = [sys.executable, "-I", "-S", __file__, str(self._owner_pid), str(int(relayed))]
        self._process = subprocess.Popen(command, stdin=read_fd, stdout=subprocess.DEVNULL, start_new_session=True)
        os.close(read_fd)
        self._previous_fd = signal.set_wakeup_fd(self._write_fd, warn_on_full_buffer=False)

    def close(self) -> None:
        is_owner = os.getpid() == self._owner_pid  # false in a child that a reward has forked
        signal.set_wakeup_fd(self._previous_fd if is_owner else -1)
        os.close(self._write_fd)
        if is_owner:
            self._process.kill()
            self._process.wait()


def end_now(signum: int) -> None:
    try:
        show_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""  # the progress bar hides it
        if select.select([], [2], [], 0)[1]:  # a full pipe would block
            os.write(2, show_cursor + b"Ended at once. A resumed run goes on from the last checkpoint.\n")
    finally:
        os._exit(128 + signum)


def _watch(parent: int, requests: StopRequests) -> None:
    for signum in STOPPING:  # a scheduler signals every process of a job
        signal.signal(signum, signal.SIG_IGN)
    while received := os.read(0, 1):
        if requests.is_repeated(received[0]):
            time.sleep(GRACE_SECONDS)
            if os.getppid() == parent:
                os.kill(parent, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), StopRequests(relayed=sys.argv[2] == "1"))
