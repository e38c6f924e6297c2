"""Tensors that wait in a temporary file, and take no memory, while they are not in use."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rlhf.errors import TrainingError, brief
from rlhf.runtime import sharding


class Shelf:
    """The file has no name, so not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._storages: list[tuple[torch.UntypedStorage, int]] = []

    def put(self, tensor: Tensor) -> Tensor:
        """It must share its memory with no other tensor. Only this process's rows are written."""
        storage = sharding.local(tensor).untyped_storage()
        try:
            self._file.write(_bytes_of(storage).to("cpu", copy=True).numpy().data)
            self._file.flush()
        except OSError as error:
            raise TrainingError(
                f"Cannot keep the reference's weights in {tempfile.gettempdir()} ({brief(error)}). "
                "Set TMPDIR to a folder with more room."
            ) from error
        self._storages.append((storage, storage.nbytes()))
        storage.resize_(0)
        return tensor

    @contextmanager
    def fetched(self) -> Iterator[None]:
        """Outside this, the tensors must not be read."""
        try:
            self._file.seek(0)
            for storage, size in self._storages:
                saved = torch.empty(size, dtype=torch.uint8)
                self._file.readinto(saved.numpy().data)
                _bytes_of(storage.resize_(size)).copy_(saved)
            yield
        finally:
            for storage, _ in self._storages:
                storage.resize_(0)


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
