"""One process or many: devices, precision and collectives."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from rlhf.errors import TrainingError, UsageError, brief
from rlhf.runtime import hardware
from rlhf.runtime.settings import RuntimeSettings

Item = TypeVar("Item")

BUCKET_ELEMENTS = 2**24


class Runtime:
    """Every process must call the collective methods in the same order, whatever its own data."""

    def __init__(self, settings: RuntimeSettings) -> None:
        _refuse_unsupported_launch()
        device_type = hardware.choose_device_type(settings.device)
        launched = int(os.environ.get("WORLD_SIZE", 1))
        # Accelerate's state is set once in a process. Alone, we leave it so that a later run can use another device.
        state = PartialState(cpu=device_type == "cpu" and launched > 1)
        if state.num_processes != launched:
            raise UsageError(
                f"{launched} processes were started, but they are not connected. "
                "Start them with `accelerate launch` and one of the files in accelerate_configs/."
            )
        if launched > 1:
            atexit.unregister(_disconnect)
            atexit.register(_disconnect, state)
        self.rank: int = state.process_index
        self.size: int = state.num_processes
        self.device: torch.device = state.device if device_type == "cuda" else torch.device(device_type)
        self.sharded = self.size > 1 and hardware.launcher_flag("ACCELERATE_USE_FSDP")
        self.precision = hardware.choose_precision(settings.precision, self.device)
        self.dtype = hardware.DTYPES[self.precision]
        if device_type == "cpu":
            torch.set_num_threads(hardware.choose_threads(settings.cpu_threads))
            hardware.keep_freed_memory()

    def __str__(self) -> str:
        processes = "" if self.size == 1 else f"{self.size} {'sharded' if self.sharded else 'replicated'} processes, "
        threads = f" × {torch.get_num_threads()}" if self.device.type == "cpu" else ""
        return f"{processes}{self.device.type}{threads}, {self.precision}"

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's part. The parts, joined in rank order, are the items in their order."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather(self, work: Callable[[], Item], has_collectives: bool = False) -> list[Item]:
        """Collective: every process's result of `work`, in rank order. If it raises anywhere, it raises everywhere.

        Work that has collectives of its own cannot tell the others, who wait in one. Its error ends this process.
        """
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            if not has_collectives:
                gather_object([(None, self._for_the_others(error))])
            raise
        outcomes = gather_object([(result, None)])
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def _for_the_others(self, error: Exception) -> Exception:
        if isinstance(error, UsageError):
            return UsageError(str(error))
        return TrainingError(f"Process {self.rank} failed with {brief(error)}")

    def on_main(self, work: Callable[[], Item]) -> Item:
        """Collective: the main process does the work, and all get its result or its error."""
        return cast(Item, self.gather(lambda: work() if self.is_main else None)[0])

    def sum_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Collective: replace each tensor with its sum over the processes, in a few large messages."""
        if self.size == 1:
            return
        bucket: list[Tensor] = []
        for index, tensor in enumerate(tensors, 1):
            bucket.append(tensor)
            sizes = [member.numel() for member in bucket]
            if sum(sizes) >= BUCKET_ELEMENTS or index == len(tensors):
                flat = torch.cat([member.flatten() for member in bucket]).to(self.device)
                torch.distributed.all_reduce(flat)
                for member, total in zip(bucket, flat.split(sizes), strict=True):
                    member.copy_(total.view_as(member))
                bucket = []


def _disconnect(state: PartialState) -> None:
    state.destroy_process_group()
    # A sharded model keeps gloo's threads alive. They need the GIL to free the last message's tensors, and abort
    # the process if they ask for it once the interpreter has begun to shut down.
    time.sleep(0.5)


def _refuse_unsupported_launch() -> None:
    fsdp1 = hardware.launcher_flag("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "2") != "2"
    if fsdp1 or hardware.launcher_flag("ACCELERATE_USE_DEEPSPEED"):
        raise UsageError("DeepSpeed and FSDP1 are not supported. To shard a model, use accelerate_configs/fsdp2.yaml.")
