"""This runs users' code so that it leaves the process's global state as it found it. Nothing here imports torch."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rlhf.errors import TrainingError, brief

Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]  # a setting's getter and setter


Snapshot = list[tuple[Callable[[], Any], Callable[[Any], Any], Any]]  # accessors, and the value that was read

_baselines: list[Snapshot] = []  # see `sharing_the_process`


class Cancelled(BaseException):
    """Cancels work after a signal, or another rank's exception. No `except Exception` should catch it."""


INTERRUPTIONS = (KeyboardInterrupt, Cancelled)  # these are never the failure of the code in which they are raised


@contextmanager
def isolated(model: Any = None) -> Iterator[None]:
    """Like `preserve_modes`, but `SystemExit` and the like become an Exception, for which the run is saved."""
    with preserve_modes(model):
        try:
            yield
        except (Exception, *INTERRUPTIONS):
            raise
        except BaseException as error:
            raise TrainingError(
                f"Your code raised {brief(error)}. To end a run early, call run.stop() in a callback."
            ) from error


@contextmanager
def preserve_modes(model: Any = None) -> Iterator[None]:
    """On leaving, restores the working directory, torch's global modes and the model's train mode.

    Several of them belong to the whole process. So this goes around a set of concurrent calls, and not around each.
    """
    snapshot = Modes(model)
    try:
        with snapshot.autograd():
            yield
    finally:
        snapshot.restore()


@contextmanager
def sharing_the_process() -> Iterator[None]:
    """Inside, users' code runs on several threads that do not wait for each other.

    A snapshot could then catch a mode that another thread's call has set for a moment, and make it last. So the modes
    of the whole process are put back only to what they are now, and the working directory only on leaving.
    """
    baseline = _baselines[0] if _baselines else _snapshot(_process_settings(sys.modules.get("torch")))
    _baselines.append(baseline)
    try:
        yield
    finally:
        _baselines.pop()
        _restore(baseline)


class Modes:
    """A snapshot of the working directory, torch's global modes and the model's train mode."""

    def __init__(self, model: Any = None) -> None:
        self._model = model
        self._torch = torch = sys.modules.get("torch")
        if torch:
            self._is_inference = torch.is_inference_mode_enabled()
            self._has_grad = torch.is_grad_enabled()
        self._train_modes = [(module, module.training) for module in model.modules()] if model is not None else []
        self._of_process = _baselines[0] if _baselines else _snapshot(_process_settings(torch))
        self._of_thread = _snapshot(_thread_settings(torch) if torch else ())

    @contextmanager
    def autograd(self) -> Iterator[None]:
        """Applies the snapshot's inference mode and grad mode, and on leaving restores the caller's.

        Inference mode has no setter, but leaving a block of it restores both modes.
        """
        if self._torch is None:
            yield
            return
        with self._torch.inference_mode(self._is_inference):
            self._torch.set_grad_enabled(self._has_grad)
            yield

    def restore(self) -> None:
        for module, is_training in self._train_modes:
            if module.training != is_training:
                module.training = is_training
        _restore(self._of_process + self._of_thread)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Applies the snapshot temporarily. This is for our own code, when a user's code calls it."""
        with preserve_modes(self._model), self.autograd():
            self.restore()
            yield


def _read_or_none(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (FileNotFoundError, RuntimeError):  # a working directory that is deleted, or a precision without a name
        return None


def _restore(snapshot: Snapshot) -> None:
    for read, write, value in snapshot:
        may_be_anothers = _baselines and read is os.getcwd  # a call on another thread may be in a folder of its own
        if not may_be_anothers and _read_or_none(read) != value:
            write(value)


def _snapshot(settings: Iterable[Accessors]) -> Snapshot:
    return [(read, write, read()) for read, write in settings]


def _process_settings(torch: Any) -> Iterator[Accessors]:
    """The getter and setter of each mode that all threads share. One that sets several others comes before those."""
    yield os.getcwd, os.chdir
    if torch is None:
        return
    yield torch.get_default_dtype, torch.set_default_dtype
    if _read_or_none(torch.get_float32_matmul_precision):  # it raises once `fp32_precision` has been set
        yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        yield partial(getattr, backend, "fp32_precision"), partial(setattr, backend, "fp32_precision")


def _thread_settings(torch: Any) -> Iterator[Accessors]:
    for device_type in ("cpu", "cuda", "mps"):
        yield partial(torch.is_autocast_enabled, device_type), partial(torch.set_autocast_enabled, device_type)
        yield partial(torch.get_autocast_dtype, device_type), partial(torch.set_autocast_dtype, device_type)
    yield partial(_autocast_depth, torch), partial(_set_autocast_depth, torch)
    yield torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)
    yield torch.get_num_threads, torch.set_num_threads
    if torch.cuda.is_initialized():
        yield torch.cuda.current_device, torch.cuda.set_device


def _autocast_depth(torch: Any) -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(torch: Any, depth: int) -> None:
    """A block that is left open keeps autocast's cached casts of the weights, which go stale at the next update."""
    while _autocast_depth(torch) > depth:
        torch.autocast_decrement_nesting()
    while _autocast_depth(torch) < depth:
        torch.autocast_increment_nesting()
    torch.clear_autocast_cache()
