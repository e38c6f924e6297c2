"""This runs users' code so that it leaves the process's global state as it found it. Nothing here imports torch."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rlhf.errors import TrainingError, brief

Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]  # a setting's getter and setter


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


class Modes:
    """A snapshot of the working directory, torch's global modes and the model's train mode."""

    def __init__(self, model: Any = None) -> None:
        self._model = model
        self._torch = torch = sys.modules.get("torch")
        if torch:
            self._is_inference = torch.is_inference_mode_enabled()
            self._has_grad = torch.is_grad_enabled()
        self._train_modes = [(module, module.training) for module in model.modules()] if model is not None else []
        settings: list[Accessors] = [(os.getcwd, os.chdir)]
        if torch:
            settings += _torch_settings(torch)
        self._settings = [(read, write, read()) for read, write in settings]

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
        for read, write, value in self._settings:
            if _read_or_none(read) != value:
                write(value)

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


def _torch_settings(torch: Any) -> Iterator[Accessors]:
    """The getter and setter of each global mode. One that sets several others comes before those."""
    for device_type in ("cpu", "cuda", "mps"):
        yield partial(torch.is_autocast_enabled, device_type), partial(torch.set_autocast_enabled, device_type)
        yield partial(torch.get_autocast_dtype, device_type), partial(torch.set_autocast_dtype, device_type)
    yield partial(_autocast_depth, torch), partial(_set_autocast_depth, torch)
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)
    yield torch.get_num_threads, torch.set_num_threads
    if _read_or_none(torch.get_float32_matmul_precision):  # it raises once `fp32_precision` has been set
        yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        yield partial(getattr, backend, "fp32_precision"), partial(setattr, backend, "fp32_precision")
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
