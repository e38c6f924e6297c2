"""Keeping a rank's threads and helper processes on its GPU. CUDA starts each of them on GPU 0."""

import os
import sys
import threading
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple


def use_in_every_thread(index: int) -> None:
    """In this one and in all that start later, users' own included."""
    import torch

    process = os.getpid()
    earlier = threading.getprofile()

    def at_first_call(*_: Any) -> None:
        """A profile function is Python's only hook at the start of a thread."""
        sys.setprofile(earlier)
        if os.getpid() == process:  # a fork cannot use CUDA
            torch.cuda.set_device(index)

    earlier = getattr(earlier, "replaced", earlier)
    vars(at_first_call)["replaced"] = earlier
    torch.cuda.set_device(index)
    threading.setprofile(at_first_call)


class Placement(NamedTuple):
    """What a helper process takes over from its rank. A GPU has the same number in both."""

    local_rank: str | None
    gpu: int

    @classmethod
    def of_this_process(cls) -> "Placement":
        torch = sys.modules.get("torch")
        gpu = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
        return cls(os.environ.get("LOCAL_RANK"), gpu)

    def adopt(self) -> None:
        """Call it before torch is imported. Most helpers never import it, and so take none of the GPU's memory."""
        if self.local_rank is not None:
            os.environ["LOCAL_RANK"] = self.local_rank
        sys.meta_path.insert(0, _OnTorchImport(self.gpu))


class _OnTorchImport(NamedTuple):
    gpu: int

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_choose(module: ModuleType) -> None:
                run(module)
                module.backends.cuda.enable_cudnn_sdp(False)  # as in its rank
                if self.gpu:
                    use_in_every_thread(self.gpu)

            vars(spec.loader)["exec_module"] = run_and_choose
        return spec
