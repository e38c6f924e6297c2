"""Ctrl-C and SIGTERM: they cut short work that changes nothing, and wait for any other."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

import torch

Item = TypeVar("Item")

NUDGE = getattr(signal, "SIGURG", None)  # ignored by default, so a late one is harmless
NUDGE_SECONDS = 0.05
MOST_POSTPONEMENTS = 20


class CutShort(BaseException):
    """Not an Exception, or it would pass for the failure of the reward in which it is raised."""


@dataclass
class _State:
    catching: bool = False
    received: int | None = None  # the first signal
    cancelled: Callable[[], bool] | None = None  # set while work may be cut short
    postponed: int = 0


_state = _State()


def received() -> int | None:
    return _state.received


def as_error(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def caught() -> Iterator[None]:
    """Inside, a signal acts only in `interruptibly`. One that finds no such work acts as usual at the end."""
    if _state.catching or threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.SIGINT, signal.SIGTERM, *([NUDGE] if NUDGE else [])]
    previous = {number: signal.signal(number, _handle) for number in numbers}
    done, _state.catching = threading.Event(), True
    if NUDGE:
        threading.Thread(target=_nudge, args=(done,), name="rlhf-interrupts", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        unanswered, _state.received, _state.catching = _state.received, None, False
    if unanswered:
        signal.raise_signal(unanswered)


def interruptibly(work: Callable[[], Item], cancelled: Callable[[], bool]) -> Item:
    """Raises CutShort, wherever the work has got to, once a signal has come or `cancelled()` is true."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    try:
        _state.cancelled, _state.postponed = cancelled, 0
        if _is_wanted():
            raise CutShort
        return work()
    finally:
        _state.cancelled = None


def in_backward_passes() -> torch.autograd.graph.saved_tensors_hooks:
    """Around a forward pass. Python handles a signal only while it runs, and a CPU's backward pass can take minutes."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _is_wanted() -> bool:
    cancelled = _state.cancelled
    return cancelled is not None and (_state.received is not None or cancelled())


def _nudge(done: threading.Event) -> None:
    """Again and again, since the work may swallow the exception. A real signal also wakes a reward that waits."""
    while not done.wait(NUDGE_SECONDS):
        if _is_wanted() and NUDGE:
            signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)


def _handle(number: int, frame: FrameType | None) -> None:
    if number != NUDGE:
        _state.received = _state.received or number
    if not _is_wanted():
        return
    # Cleaning up gets a second. Stopped half-way, it could leave autocast on, or the reference's weights in the model.
    if (isinstance(sys.exception(), CutShort) or _in_context_switch(frame)) and _state.postponed < MOST_POSTPONEMENTS:
        _state.postponed += 1
        return
    _state.postponed = 0
    raise CutShort


def _in_context_switch(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not interruptibly.__code__:
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            return True
        frame = frame.f_back
    return False
