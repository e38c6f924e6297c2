"""Running users' code so that it leaves the process as it found it. Nothing here loads torch."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rlhf.errors import TrainingError, brief


class Cancelled(BaseException):
    """Work is given up for a signal, or for another process's error. No `except Exception` should catch that."""


INTERRUPTIONS = (KeyboardInterrupt, Cancelled)  # these are never the failure of the code in which they are raised


@contextmanager
def isolated(model: Any = None) -> Iterator[None]:
    """`modes_kept`, and whatever is raised comes out as an Exception, for which a run is saved and all ranks stop."""
    with modes_kept(model):
        try:
            yield
        except (Exception, *INTERRUPTIONS):
            raise
        except BaseException as error:
            raise TrainingError(
                f"Your code raised {brief(error)}. To end a run early, call run.stop() in a callback."
            ) from error


@contextmanager
def modes_kept(model: Any = None) -> Iterator[None]:
    """Puts back the working directory, torch's global modes and the model's train mode.

    Several of them belong to the whole process. So this goes around a set of concurrent calls, and not around each.
    """
    before = Modes(model)
    try:
        with before.autograd():
            yield
    finally:
        before.put_back()


class Modes:
    """As they are now."""

    def __init__(self, model: Any = None) -> None:
        self._model = model
        self._torch = torch = sys.modules.get("torch")
        self._autograd = (torch.is_inference_mode_enabled(), torch.is_grad_enabled()) if torch else None
        self._train_modes = [(module, module.training) for module in model.modules()] if model is not None else []
        settings = [(os.getcwd, os.chdir), *(_torch_settings(torch) if torch else ())]
        self._settings = [(read, write, read()) for read, write in settings]

    @contextmanager
    def autograd(self) -> Iterator[None]:
        """Inference mode has no setter. But leaving a block of it puts back what the block found, grad mode too."""
        if self._torch is None or self._autograd is None:
            yield
            return
        is_inference, has_grad = self._autograd
        with self._torch.inference_mode(is_inference):
            self._torch.set_grad_enabled(has_grad)
            yield

    def put_back(self) -> None:
        for module, is_training in self._train_modes:
            if module.training != is_training:
                module.training = is_training
        for read, write, value in self._settings:
            if _reading(read) != value:
                write(value)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Around our own work, when a user's code calls it."""
        with modes_kept(self._model), self.autograd():
            self.put_back()
            yield


def _reading(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (FileNotFoundError, RuntimeError):  # a working directory that is deleted, or a precision without a name
        return None


def _torch_settings(torch: Any) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """The getter and the setter of each, with any that sets several before those several."""
    for kind in ("cpu", "cuda", "mps"):
        yield partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)
        yield partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)
    yield partial(_autocast_depth, torch), partial(_set_autocast_depth, torch)
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)
    yield torch.get_num_threads, torch.set_num_threads
    if _reading(torch.get_float32_matmul_precision):  # it raises once `fp32_precision` has been set
        yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        yield partial(getattr, backend, "fp32_precision"), partial(setattr, backend, "fp32_precision")
    if torch.cuda.is_initialized():
        yield torch.cuda.current_device, torch.cuda.set_device


def _autocast_depth(torch: Any) -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(torch: Any, depth: int) -> None:
    """While a block is open, autocast keeps its casts of the weights, and uses them after the weights have changed."""
    while (now := _autocast_depth(torch)) != depth:
        (torch.autocast_decrement_nesting if now > depth else torch.autocast_increment_nesting)()
    torch.clear_autocast_cache()
