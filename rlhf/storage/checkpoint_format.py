"""The checkpoint format, which docs/checkpoints.md describes. A checkpoint appears whole, or not at all."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.errors import TrainingError, UsageError, brief
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime
from rlhf.storage import disk
from rlhf.storage.migrations import FORMAT_VERSION, State, StrictState, migrate

STATE, CHECKSUMS = "state.json", "checksums.json"


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None:
        """A tensor that was split comes as the list of its pieces. All are views of files: copy what is kept."""


class Position(NamedTuple):
    iteration: int  # how many are done
    steps: int | None = None  # of the next one's update, if that has begun

    @property
    def name(self) -> str:
        return f"iteration-{self.iteration:08}" + ("" if self.steps is None else f"-step-{self.steps:06}")

    @staticmethod
    def of(path: Path) -> "Position":
        return Position(*map(int, re.findall(r"\d+", path.name)))

    @staticmethod
    def of_state(state: State) -> "Position":
        return Position(state["position"]["iteration"], state["position"]["steps"])


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.glob("*") if re.fullmatch(r"iteration-\d{8}(-step-\d{6})?", path.name))


def save(path: Path, state: State, runtime: Runtime) -> None:
    """Collective. Each process writes its own rows of the split tensors, and the first one everything else."""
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

    def write_tensors() -> dict[str, str]:
        if runtime.rank >= len(files):
            return {}
        file = draft / files[runtime.rank]
        with disk.writing(path), ThreadPoolExecutor() as pool:
            draft.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, file)
            checksum = pool.submit(disk.checksum, file)  # while we wait for the disk
            disk.sync(file)
            return {file.name: checksum.result()}

    def publish(shares: list[dict[str, str]]) -> None:
        if missing := [name for name in files if not (draft / name).exists()]:
            raise TrainingError(f"{draft / missing[0]} is not to be seen from the first machine. {disk.MUST_BE_SHARED}")
        with disk.writing(path):
            (draft / STATE).write_text(json.dumps(document, allow_nan=False), encoding="utf-8")
            checksums = {name: digest for share in shares for name, digest in share.items()}
            (draft / CHECKSUMS).write_text(
                json.dumps(checksums | {STATE: disk.checksum(draft / STATE)}), encoding="utf-8"
            )
            disk.follow_umask(draft)
            disk.publish(path)

    try:
        shares = runtime.gather(write_tensors)
        runtime.on_main(lambda: publish(shares))
    except TrainingError:
        if runtime.is_main:
            disk.discard_draft(path)
        raise


def damage(path: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    name = STATE
    try:
        document = json.loads((path / STATE).read_bytes())
        if (version := document["format_version"]) > FORMAT_VERSION:
            raise UsageError(f"The checkpoint {path} has format version {version}, from a newer rlhf. Upgrade rlhf.")
        files, name = [STATE, *document["tensor_files"]], CHECKSUMS
        expected = json.loads((path / CHECKSUMS).read_bytes())
        if set(files) != set(expected) or not set(files) <= {file.name for file in path.iterdir()}:
            return "it lacks a file, or a checksum"
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(disk.checksum, [path / name for name in files]))
        wrong = [name for name, checksum in zip(files, found, strict=True) if checksum != expected[name]]
        return f"{wrong[0]} has been cut short or altered" if wrong else None
    except UsageError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        return f"{name} cannot be read: {brief(error)}"
    except OSError as error:  # it may be whole, and out of reach
        raise UsageError(f"Cannot read the checkpoint {path} ({brief(error)}). Check its disk and rights.") from error


def load(path: Path) -> State:
    """Its state, in today's format. Ask for its `damage` first."""
    if not path.is_dir():
        raise UsageError(f"The checkpoint {path} is not to be seen from every machine. {disk.MUST_BE_SHARED}")
    text = (path / STATE).read_bytes()
    files = [load_file(path / name) for name in json.loads(text)["tensor_files"]]

    def with_tensors(value: dict[str, Any]) -> Any:
        if "$pieces" in value:
            return [tensors[value["$pieces"]] for tensors in files]
        return files[0][value["$tensor"]] if "$tensor" in value else StrictState(value, path)

    document = json.loads(text, object_hook=with_tensors)
    return migrate(document["state"], document["format_version"], path)
