"""This handles Ctrl-C and SIGTERM. The first signal cancels work that changes no state, and waits for other work."""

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

from rlhf.runtime.second_signal import STOPPING, SignalWatchdog, StopRequests, end_now
from rlhf.utils.isolation import Cancelled as Cancelled

Item = TypeVar("Item")

NUDGE = getattr(signal, "SIGURG", None)  # wakes the main thread. It is ignored by default, so a late one is harmless
NUDGE_SECONDS = 0.05
MOST_POSTPONEMENTS = 20
PARENTS = {os.getpid(): os.getppid()}  # the parent at start-up, keyed by our pid so that a forked child finds none


@dataclass
class _State:
    previous_handlers: dict[int, Any] = field(default_factory=dict)  # the handlers that ours have replaced
    received: int | None = None  # the first signal
    cancelled: Callable[[], bool] | None = None  # set only inside `interruptibly`
    postponed: int = 0  # how often in a row the handler has let a clean-up go on
    has_raised: bool = False  # whether `Cancelled` has been raised in the current work
    requests: StopRequests | None = None
    watchdog: SignalWatchdog | None = None


_state = _State()


def received() -> int | None:
    return _state.received


def as_error(signum: int) -> BaseException:
    return KeyboardInterrupt() if signum == signal.SIGINT else SystemExit(128 + signum)


@contextmanager
def caught() -> Iterator[None]:
    """Inside, a signal acts only within `interruptibly`. If it cancels nothing, it is raised again on leaving."""
    if _state.previous_handlers or threading.current_thread() is not threading.main_thread():
        yield
        return
    launcher = _launcher()
    signums = [*STOPPING, NUDGE] if NUDGE else [*STOPPING]
    if launcher and hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signums.append(signal.SIGHUP)  # a launcher does not outlive its terminal, and takes its processes with it
    _state.requests = StopRequests(relayed=launcher is not None)
    _state.watchdog = SignalWatchdog(_state.requests.relayed) if os.name == "posix" else None
    _state.previous_handlers = {signum: signal.signal(signum, _handle) for signum in signums}
    done = threading.Event()
    if NUDGE:
        threading.Thread(target=_nudge, args=(done, launcher), name="rlhf-interrupts", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        pending = _stop_catching()
    if pending:
        signal.raise_signal(pending)


def _stop_catching() -> int | None:
    for signum, handler in _state.previous_handlers.items():
        signal.signal(signum, signal.SIG_DFL if handler is None else handler)
    if _state.watchdog:
        _state.watchdog.close()
    pending = _state.received
    vars(_state).update(vars(_State()))
    return pending


def _reset_signals_after_fork() -> None:
    """A reward's forked workers must die when it terminates them, even in the instant after the fork."""
    thread_state = threading.local()

    def block() -> None:
        thread_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, thread_state.mask)

    os.register_at_fork(after_in_child=_stop_catching)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


if hasattr(os, "register_at_fork"):
    _reset_signals_after_fork()


def interruptibly(work: Callable[[], Item], cancelled: Callable[[], bool]) -> Item:
    """Runs `work`, and raises `Cancelled` wherever it has got to once a signal has come or `cancelled()` is true."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    try:
        _state.cancelled = cancelled
        _state.postponed = 0
        _state.has_raised = False
        if _should_cancel():
            raise Cancelled
        result = work()
        if _state.has_raised:  # a bare `except:` has swallowed it, and may have made up a score
            raise Cancelled
        return result
    finally:
        _state.cancelled = None


@contextmanager
def shielded() -> Iterator[None]:
    """Inside `interruptibly`, protects code that must not be cancelled."""
    cancelled = _state.cancelled
    _state.cancelled = None
    try:
        yield
    finally:
        _state.cancelled = cancelled


def in_backward_passes() -> torch.autograd.graph.saved_tensors_hooks:
    """Wrap a forward pass in this to make its backward pass interruptible.

    Python handles a signal only while Python code runs, and a backward pass on a CPU can take minutes. These hooks run
    Python code for each saved tensor.
    """
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _should_cancel() -> bool:
    cancelled = _state.cancelled
    return cancelled is not None and (_state.received is not None or cancelled())


def _launcher() -> int | None:
    """The launcher's pid, if there is one.

    A launcher that is killed would leave its ranks training unseen. Any other parent may well exit, as under nohup.
    """
    launched = {"TORCHELASTIC_RUN_ID", "ACCELERATE_USE_CPU"} & os.environ.keys()
    return PARENTS.get(os.getpid()) if launched else None


def _nudge(done: threading.Event, launcher: int | None) -> None:
    """Signals the main thread repeatedly, since the work may swallow `Cancelled`. That also wakes a blocked call."""
    while not done.wait(NUDGE_SECONDS):
        if launcher not in (None, os.getppid()):
            _state.received = _state.received or signal.SIGTERM
        if _should_cancel() and NUDGE:
            signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)


def _handle(signum: int, frame: FrameType | None) -> None:
    if _state.requests and _state.requests.is_repeated(signum):
        end_now(signum)
    if signum != NUDGE:
        _state.received = _state.received or signum
    if not _should_cancel():
        return
    # A clean-up gets a second. Stopped half-way, it could leave autocast on, or the reference's weights in the model.
    is_cleaning_up = isinstance(sys.exception(), Cancelled) or _in_enter_or_exit(frame)
    if is_cleaning_up and _state.postponed < MOST_POSTPONEMENTS:
        _state.postponed += 1
        return
    _state.postponed = 0
    _state.has_raised = True
    raise Cancelled


def _in_enter_or_exit(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not interruptibly.__code__:
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            return True
        frame = frame.f_back
    return False
