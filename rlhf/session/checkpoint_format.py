"""Saves, verifies and loads checkpoints, in the format that docs/checkpoints.md describes. Saving is atomic."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.errors import TrainingError, UsageError, brief
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime
from rlhf.storage import disk
from rlhf.storage.migrations import FORMAT_VERSION, State, StrictState, migrate

STATE = "state.json"
CHECKSUMS = "checksums.json"


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None:
        """A sharded tensor arrives as the list of its shards. Tensors are views of files, so copy any that you keep."""


def save(path: Path, state: State, runtime: Runtime) -> None:
    """Collective: each rank writes its shards of the sharded tensors, and rank 0 writes everything else."""
    tensors: dict[str, Tensor] = {}

    def without_tensors(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: without_tensors(inner, f"{name}/{key}") for key, inner in value.items()}
        if not isinstance(value, Tensor):
            return value
        if sharding.is_sharded(value) or runtime.is_main:
            tensors[name] = sharding.local_shard(value.detach())
        return {"$pieces" if sharding.is_sharded(value) else "$tensor": name}

    files = [f"tensors-{rank}.safetensors" for rank in range(runtime.world_size if runtime.sharded else 1)]
    document = {"format_version": FORMAT_VERSION, "tensor_files": files, "state": without_tensors(state, "")}
    draft = disk.draft_of(path)

    def write_tensors() -> str | None:
        """Returns the checksum of this rank's file, if it has one."""
        if runtime.rank >= len(files):
            return None
        file = draft / files[runtime.rank]
        with disk.writing(path), ThreadPoolExecutor() as pool:
            draft.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, file)
            checksum = pool.submit(disk.checksum, file)  # while we wait for the disk
            disk.sync(file)
            return checksum.result()

    def publish(checksums_by_rank: list[str | None]) -> None:
        if missing := [name for name in files if not (draft / name).exists()]:
            raise TrainingError(f"{draft / missing[0]} is not visible from the first machine. {disk.MUST_BE_SHARED}")
        with disk.writing(path):
            (draft / STATE).write_text(json.dumps(document, allow_nan=False), encoding="utf-8")
            checksums = dict(zip(files, checksums_by_rank, strict=False))
            checksums[STATE] = disk.checksum(draft / STATE)
            (draft / CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")
            disk.follow_umask(draft)
            disk.publish(path)

    try:
        checksums_by_rank = runtime.gather(write_tensors)
        runtime.on_main(lambda: publish(checksums_by_rank))
    except TrainingError:
        if runtime.is_main:
            disk.discard_draft(path)
        raise


def damage(path: Path) -> str | None:
    """Says what is wrong with a checkpoint, or returns None if it is intact."""
    reading = STATE
    try:
        document = json.loads((path / STATE).read_bytes())
        if (version := document["format_version"]) > FORMAT_VERSION:
            raise UsageError(f"The checkpoint {path} has format version {version}, from a newer rlhf. Upgrade rlhf.")
        files = [STATE, *document["tensor_files"]]
        reading = CHECKSUMS
        expected = json.loads((path / CHECKSUMS).read_bytes())
        if set(files) != set(expected) or not set(files) <= {file.name for file in path.iterdir()}:
            return "it lacks a file, or a checksum"
        with ThreadPoolExecutor() as pool:
            for name, checksum in zip(files, pool.map(disk.checksum, map(path.joinpath, files)), strict=True):
                if checksum != expected[name]:
                    return f"{name} has been cut short or altered"
        return None
    except UsageError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        return f"{reading} cannot be read: {brief(error)}"
    except OSError as error:  # the checkpoint may be intact, so do not fall back on an older one
        raise UsageError(f"Cannot read the checkpoint {path} ({brief(error)}). Check its disk and rights.") from error


def load(path: Path) -> State:
    """Returns the checkpoint's state, migrated to the current format. Call `damage` first to verify it."""
    if not path.is_dir():
        raise UsageError(f"The checkpoint {path} is not visible from every machine. {disk.MUST_BE_SHARED}")
    text = (path / STATE).read_bytes()
    files = [load_file(path / name) for name in json.loads(text)["tensor_files"]]

    def with_tensors(value: dict[str, Any]) -> Any:
        if "$pieces" in value:
            return [tensors[value["$pieces"]] for tensors in files]
        return files[0][value["$tensor"]] if "$tensor" in value else StrictState(value, path)

    document = json.loads(text, object_hook=with_tensors)
    return migrate(document["state"], document["format_version"], path)
