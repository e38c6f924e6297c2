"""The policy's weights, in the forms that vLLM loads: an adapter, or a checkpoint that is written a block at a time."""

import copy
import re
import secrets
import shutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

import torch
from filelock import FileLock, Timeout
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlhf.errors import UsageError
from rlhf.inference.engine import PolicyWeights
from rlhf.models import saved_adapter
from rlhf.storage import disk

FOLDER_PREFIX = ".vllm-weights-"
LOCK = "lock"
LABEL = re.compile(rf"(.*{re.escape(FOLDER_PREFIX)}\w+)/(\d+)-(\d+)")
LORA_MATRIX = re.compile(r"(.+\.lora_[AB])\.[^.]+\.weight")
BLOCK = re.compile(r"(.*?\.\d+\.)?")  # how the names of one block's weights begin


class Published(NamedTuple):
    """One update's weights. A server knows them by their `label`, which is the path of their files."""

    folder: Path  # the run's
    serial: int  # counts the updates, since a version may be sent twice
    version: int

    @property
    def label(self) -> str:
        return f"{self.folder}/{self.serial}-{self.version}"

    @property
    def name(self) -> str:
        """Of the adapter, and the salt of the prefix cache. vLLM would reuse a cache under a name that it has seen."""
        return f"rlhf-{self.folder.name.removeprefix(FOLDER_PREFIX)}-{self.serial}"

    def is_met_by(self, found: Self | None) -> bool:
        """Whether those are these weights, or later ones of the same run."""
        return found is not None and found.folder == self.folder and found.serial >= self.serial

    @classmethod
    def of_label(cls, label: object) -> Self | None:
        """None for a label that no run has set."""
        match = LABEL.fullmatch(str(label))
        return cls(Path(match[1]), int(match[2]), int(match[3])) if match else None


def new_folder(parent: Path) -> tuple[Path, FileLock]:
    """The lock tells other runs that this one is alive."""
    folder = parent.resolve() / f"{FOLDER_PREFIX}{secrets.token_hex(4)}"
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"Cannot make {folder} ({error.strerror}). Set vllm.weights_folder.") from None
    lock = FileLock(folder / LOCK, thread_local=False)
    lock.acquire()
    return folder, lock


def is_in_use(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    try:
        with FileLock(folder / LOCK, blocking=False):
            return False
    except (Timeout, PermissionError):  # another user's lock cannot be tried
        return True


def checkpoint_blocks(weights: PolicyWeights, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """Collective: the weights of one block after another, as a checkpoint has them. Matrices are cast to `dtype`.

    transformers renames and joins some weights as it loads them, such as a mixture's experts, and vLLM knows only the
    checkpoint's names.
    """
    for _, block in groupby(weights, lambda item: BLOCK.findall(item[0])[0]):
        tensors = {name: t.to(dtype) if t.ndim > 1 and t.is_floating_point() else t for name, t in block}
        yield revert_weight_conversion(weights.model, tensors)
        del tensors  # before the next block is gathered


def write(weights: PolicyWeights, published: Published, dtype: torch.dtype, kept: int) -> None:
    """Collective, with other processes that only iterate. Of the run's updates, only the newest `kept` stay on disk."""
    path = Path(published.label)
    with disk.writing(path):
        path.mkdir()
        if weights.adapter_config is None:
            for number, block in enumerate(checkpoint_blocks(weights, dtype)):
                _save(block, path / f"model-{number:05}.safetensors")
                block.clear()
        else:
            _write_adapter(weights, path)
        disk.follow_umask(path)
    for other in published.folder.iterdir():
        if (older := Published.of_label(other)) and older.serial <= published.serial - kept:
            shutil.rmtree(other, ignore_errors=True)


def _write_adapter(weights: PolicyWeights, path: Path) -> None:
    tensors = {}
    for name, tensor in weights:
        if not (match := LORA_MATRIX.fullmatch(name)):
            raise UsageError(f"vLLM cannot take the trained weight {name} in an adapter. Use engine 'local'.")
        tensors[f"base_model.model.{match[1]}.weight"] = tensor.cpu()
    _save(tensors, path / saved_adapter.WEIGHTS)
    config = copy.deepcopy(weights.adapter_config)
    config.init_lora_weights = True
    config.save_pretrained(path)


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    # safetensors refuses views of one tensor, as the experts are.
    save_file({name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}, file, {"format": "pt"})
