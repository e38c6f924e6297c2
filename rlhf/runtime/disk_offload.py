"""This offloads tensors to a temporary file, so that they take no memory while they are not in use."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rlhf.errors import TrainingError, brief
from rlhf.runtime import sharding


class DiskOffload:
    """The file has no name, so not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._tensors: list[tuple[Tensor, Tensor]] = []  # each with a meta tensor of its shape, strides and dtype

    @torch.no_grad()  # with gradients on, a DTensor's local shard is a new view at each call
    def put(self, tensor: Tensor) -> Tensor:
        """Offloads this rank's shard of the tensor, which must share its memory with no other tensor."""
        local = sharding.local_shard(tensor)
        saved = local.to("cpu", copy=True)
        try:
            self._file.write(_bytes_of(saved))
            self._file.flush()
        except OSError as error:
            raise TrainingError(
                f"Cannot keep the reference's weights in {tempfile.gettempdir()} ({brief(error)}). "
                "Set TMPDIR to a folder with more room."
            ) from error
        self._tensors.append((local, torch.empty_like(saved, device="meta")))
        _release(local)
        return tensor

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Inside, the tensors are back on their devices. Outside, they must not be read."""
        try:
            self._file.seek(0)
            for local, layout in self._tensors:
                saved = torch.empty_like(layout, device="cpu")
                self._file.readinto(_bytes_of(saved))
                local.data = saved.to(local.device)
            yield
        finally:
            for local, _ in self._tensors:
                _release(local)


def _release(tensor: Tensor) -> None:
    """Frees the tensor's memory by replacing its storage, since MPS cannot resize one."""
    tensor.data = tensor.new_empty(0)


def _bytes_of(tensor: Tensor) -> memoryview:
    """A writable view of a CPU tensor's memory."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().data
