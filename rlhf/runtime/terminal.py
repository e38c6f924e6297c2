"""This lets a run go on when its terminal, or the reader of its pipe, has gone."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TextIO

READER_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


def outlive_the_terminal() -> None:
    """From now on a hang-up does nothing, and what is printed for a reader that has gone is dropped."""
    for stream in (sys.__stdout__, sys.__stderr__):
        # The streams stay the same objects, since loggers and progress bars hold them already.
        if stream is not None and "write" not in vars(stream):
            for method in ("write", "flush"):
                vars(stream)[method] = partial(_call_or_drop, stream, getattr(stream, method))
    can_handle = hasattr(signal, "SIGHUP") and threading.current_thread() is threading.main_thread()
    if can_handle and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: None)  # not SIG_IGN, which subprocesses would inherit


def _call_or_drop(stream: TextIO, method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except OSError as error:
        is_gone = error.errno in READER_GONE and not stream.seekable()  # a file's EIO is a failing disk
        if not is_gone:
            raise
    with open(os.devnull, "wb") as devnull:
        os.dup2(devnull.fileno(), stream.fileno())
    return method(*arguments)
