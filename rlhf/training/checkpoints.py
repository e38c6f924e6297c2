"""A checkpoint is a folder with `state.json` and `tensors.safetensors`. It appears whole, or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.errors import UsageError, brief

FORMAT_VERSION = 1
State = dict[str, Any]  # nested dicts of CPU tensors and JSON values


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        _remove(path)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove(path: Path) -> None:
    """Renamed first, so that a half-deleted folder never passes for a whole one."""
    doomed = path.with_name(f".{path.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("iteration-" + "[0-9]" * 8))


def iteration_of(path: Path) -> int:
    return int(path.name.removeprefix("iteration-"))


def save(folder: Path, iteration: int, state: State, keep: int) -> None:
    tensors: dict[str, Tensor] = {}

    def without_tensors(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value.contiguous()
            return {"$tensor": name}
        if isinstance(value, dict):
            return {key: without_tensors(inner, f"{name}/{key}") for key, inner in value.items()}
        return value

    document = {"format_version": FORMAT_VERSION, "state": without_tensors(state, "")}
    with atomic_folder(folder / f"iteration-{iteration:08}") as partial:
        save_file(tensors, partial / "tensors.safetensors")
        (partial / "state.json").write_text(json.dumps(document), encoding="utf-8")
    for old in saved(folder)[:-keep]:
        _remove(old)


def load(path: Path) -> State:
    try:
        text = (path / "state.json").read_text(encoding="utf-8")
        version = json.loads(text)["format_version"]
        if version == FORMAT_VERSION:
            tensors = load_file(path / "tensors.safetensors")
            return json.loads(text, object_hook=lambda d: tensors[d["$tensor"]] if "$tensor" in d else d)["state"]
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UsageError(f"The checkpoint {path} is damaged ({brief(error)}). Move it away to do without.") from error
    raise UsageError(f"The checkpoint {path} has format version {version}, from a newer rlhf. Upgrade to resume it.")
