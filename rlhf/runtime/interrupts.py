"""Ctrl-C and SIGTERM: the first cuts short work that changes nothing, and waits for any other."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

import torch

from rlhf.runtime.second_signal import STOPPING, Requests, SignalWatchdog, end_now
from rlhf.utils.isolation import Cancelled as Cancelled

Item = TypeVar("Item")

NUDGE = getattr(signal, "SIGURG", None)  # ignored by default, so a late one is harmless
NUDGE_SECONDS = 0.05
MOST_POSTPONEMENTS = 20
PARENTS = {os.getpid(): os.getppid()}  # as they were at start-up


@dataclass
class _State:
    previous: dict[int, Any] = field(default_factory=dict)  # the handlers that ours have replaced
    received: int | None = None  # the first signal
    cancelled: Callable[[], bool] | None = None  # set while work may be cut short
    postponed: int = 0
    has_cut: bool = False  # CutShort has been raised in that work
    requests: Requests | None = None
    watchdog: SignalWatchdog | None = None


_state = _State()


def received() -> int | None:
    return _state.received


def as_error(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def caught() -> Iterator[None]:
    """Inside, a signal acts only in `interruptibly`. One that finds no such work acts as usual at the end."""
    if _state.previous or threading.current_thread() is not threading.main_thread():
        yield
        return
    launcher = _launcher()
    numbers = [*STOPPING, *([NUDGE] if NUDGE else [])]
    if launcher and hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a launcher does not outlive its terminal, and takes its processes with it
    _state.requests = Requests(relayed=launcher is not None)
    _state.watchdog = SignalWatchdog(_state.requests.relayed) if os.name == "posix" else None
    _state.previous = {number: signal.signal(number, _handle) for number in numbers}
    done = threading.Event()
    if NUDGE:
        threading.Thread(target=_nudge, args=(done, launcher), name="rlhf-interrupts", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        unanswered = _stop_catching()
    if unanswered:
        signal.raise_signal(unanswered)


def _stop_catching() -> int | None:
    for number, handler in _state.previous.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if _state.watchdog:
        _state.watchdog.close()
    unanswered = _state.received
    vars(_state).update(vars(_State()))
    return unanswered


def _spare_forked_children() -> None:
    """A reward's workers must die when it terminates them, even in the instant after the fork."""
    own = threading.local()

    def block() -> None:
        own.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, own.mask)

    os.register_at_fork(after_in_child=_stop_catching)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


if hasattr(os, "register_at_fork"):
    _spare_forked_children()


def interruptibly(work: Callable[[], Item], cancelled: Callable[[], bool]) -> Item:
    """Raises CutShort, wherever the work has got to, once a signal has come or `cancelled()` is true."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    try:
        _state.cancelled, _state.postponed = cancelled, 0
        _state.has_cut = False
        if _is_wanted():
            raise Cancelled
        result = work()
        if _state.has_cut:  # a bare `except:` has swallowed it, and may have made up a score
            raise Cancelled
        return result
    finally:
        _state.cancelled = None


@contextmanager
def shielded() -> Iterator[None]:
    """Within `interruptibly`, around what must not be cut short."""
    cancelled, _state.cancelled = _state.cancelled, None
    try:
        yield
    finally:
        _state.cancelled = cancelled


def in_backward_passes() -> torch.autograd.graph.saved_tensors_hooks:
    """Around a forward pass. Python handles a signal only while it runs, and a CPU's backward pass can take minutes."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _is_wanted() -> bool:
    cancelled = _state.cancelled
    return cancelled is not None and (_state.received is not None or cancelled())


def _launcher() -> int | None:
    """One that is killed would leave its processes training unseen. Any other parent may well exit, as under nohup."""
    launched = {"TORCHELASTIC_RUN_ID", "ACCELERATE_USE_CPU"} & os.environ.keys()
    return PARENTS.get(os.getpid()) if launched else None


def _nudge(done: threading.Event, launcher: int | None) -> None:
    """Again and again, since the work may swallow the exception. A real signal also wakes a reward that waits."""
    while not done.wait(NUDGE_SECONDS):
        if launcher not in (None, os.getppid()):
            _state.received = _state.received or signal.SIGTERM
        if _is_wanted() and NUDGE:
            signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)


def _handle(number: int, frame: FrameType | None) -> None:
    if _state.requests and _state.requests.is_repeated(number):
        end_now(number)
    if number != NUDGE:
        _state.received = _state.received or number
    if not _is_wanted():
        return
    # Cleaning up gets a second. Stopped half-way, it could leave autocast on, or the reference's weights in the model.
    if (isinstance(sys.exception(), Cancelled) or _in_context_switch(frame)) and _state.postponed < MOST_POSTPONEMENTS:
        _state.postponed += 1
        return
    _state.postponed = 0
    _state.has_cut = True
    raise Cancelled


def _in_context_switch(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not interruptibly.__code__:
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            return True
        frame = frame.f_back
    return False
