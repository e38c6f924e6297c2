"""This keeps a rank's threads and subprocesses on its GPU. CUDA starts each of them on GPU 0."""

import os
import sys
import threading
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple


def use_in_every_thread(index: int) -> None:
    """Makes this GPU the current device of this thread and of all that start later, including the user's."""
    import torch

    pid = os.getpid()
    previous_hook = threading.getprofile()

    def at_first_call(*_: Any) -> None:
        """A profile function is Python's only hook at the start of a thread."""
        sys.setprofile(previous_hook)
        if os.getpid() == pid:  # a fork cannot use CUDA
            torch.cuda.set_device(index)

    # A second call replaces our first hook, so that the hooks do not pile up.
    previous_hook = getattr(previous_hook, "replaced", previous_hook)
    vars(at_first_call)["replaced"] = previous_hook
    torch.cuda.set_device(index)
    threading.setprofile(at_first_call)


class Placement(NamedTuple):
    """What a subprocess inherits from its rank. A GPU has the same index in both."""

    local_rank: str | None
    gpu: int

    @classmethod
    def of_this_process(cls) -> "Placement":
        torch = sys.modules.get("torch")
        gpu = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
        return cls(os.environ.get("LOCAL_RANK"), gpu)

    def adopt(self) -> None:
        """Call this before torch is imported. Most subprocesses never import it, and so take no GPU memory."""
        if self.local_rank is not None:
            os.environ["LOCAL_RANK"] = self.local_rank
        sys.meta_path.insert(0, _OnTorchImport(self.gpu))


class _OnTorchImport(NamedTuple):
    """An import hook that selects the GPU as soon as torch has been imported."""

    gpu: int

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec and spec.loader:
            exec_module = spec.loader.exec_module

            def exec_and_select_gpu(module: ModuleType) -> None:
                exec_module(module)
                module.backends.cuda.enable_cudnn_sdp(False)  # see `hardware.disable_cudnn_attention`
                if self.gpu:
                    use_in_every_thread(self.gpu)

            vars(spec.loader)["exec_module"] = exec_and_select_gpu
        return spec
