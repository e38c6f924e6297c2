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
ECHO_SECONDS = 0.3  # one request may arrive twice: `timeout`, for one, signals both its child and its group
PATIENCE_SECONDS = 1.0  # for the parent to end by itself


class Requests:
    """`relayed` is for a process whose launcher may follow the terminal's SIGINT with a SIGTERM of its own."""

    def __init__(self, relayed: bool) -> None:
        self.relayed = relayed
        self._first_seen: dict[int | None, float] = {}

    def is_repeated(self, number: int) -> bool:
        """Notes a signal, and says whether it is a second request to stop."""
        if number not in STOPPING:
            return False
        now = time.monotonic()
        return now - self._first_seen.setdefault(number if self.relayed else None, now) > ECHO_SECONDS


class SignalWatchdog:
    """Make and close it on the main thread."""

    def __init__(self, relayed: bool) -> None:
        self._owner = os.getpid()
        reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        command = [sys.executable, "-I", "-S", __file__, str(self._owner), str(int(relayed))]
        self._process = subprocess.Popen(command, stdin=reading, stdout=subprocess.DEVNULL, start_new_session=True)
        os.close(reading)
        self._previous = signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)

    def close(self) -> None:
        is_owner = os.getpid() == self._owner  # and not a reward's fork of it
        signal.set_wakeup_fd(self._previous if is_owner else -1)
        os.close(self._writing)
        if is_owner:
            self._process.kill()
            self._process.wait()


def end_now(number: int) -> None:
    try:
        show_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""  # the progress bar hides it
        if select.select([], [2], [], 0)[1]:  # a full pipe would block
            os.write(2, show_cursor + b"Ended at once. A resumed run goes on from the last checkpoint.\n")
    finally:
        os._exit(128 + number)


def _watch(parent: int, requests: Requests) -> None:
    for number in STOPPING:  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    while numbers := os.read(0, 1):
        if requests.is_repeated(numbers[0]):
            time.sleep(PATIENCE_SECONDS)
            if os.getppid() == parent:
                os.kill(parent, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), Requests(relayed=sys.argv[2] == "1"))
