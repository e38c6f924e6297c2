"""This connects the ranks that a launcher has started, and refuses the launches that would go wrong."""

import atexit
import os
import sys
import time
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import torch
from accelerate import PartialState

from rlhf.errors import UsageError, should_print
from rlhf.runtime import gpu_affinity
from rlhf.runtime.hardware import launcher_flag, local_world_size, world_size
from rlhf.runtime.terminal import outlive_the_terminal

# A rank may wait for another's whole rollout. The watchdog, and not this time-out, notices one that has died.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
FIX = "Launch with one of the files in accelerate_configs/, such as multi_gpu.yaml or multi_cpu.yaml."


def connect(device_type: str) -> PartialState:
    outlive_the_terminal()
    _refuse_unsupported()
    # With this on, transformers leaves every model empty on all but rank 0, including a reward's models.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    launched = world_size()
    launched_locally = local_world_size()
    if device_type == "cuda" and launched_locally > torch.cuda.device_count():
        raise UsageError(
            f"{launched_locally} processes were started on this machine, which has {torch.cuda.device_count()} GPUs. "
            "Lower --num_processes."
        )
    if launched > 1 and not {"RANK", "MASTER_ADDR"} <= os.environ.keys():
        raise UsageError(f"WORLD_SIZE is {launched}, but nothing says how to reach the other processes. {FIX}")
    # Accelerate's state is set once in a process. A single rank leaves `cpu` off, so that a later run can use a GPU.
    on_cpus = device_type == "cpu" and (launched > 1 or "LOCAL_RANK" in os.environ)
    state = PartialState(cpu=on_cpus, timeout=COLLECTIVE_TIMEOUT)
    if state.num_processes != launched:
        raise UsageError(f"{launched} processes were started, but they are not connected. {FIX}")
    if torch.distributed.is_initialized():
        _prepare_to_exit()
    if device_type == "cuda" and state.device.index:
        gpu_affinity.use_in_every_thread(state.device.index)
    return state


def _refuse_unsupported() -> None:
    fsdp1 = launcher_flag("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "2") != "2"
    if fsdp1 or launcher_flag("ACCELERATE_USE_DEEPSPEED") or launcher_flag("ACCELERATE_USE_MEGATRON_LM"):
        raise UsageError(
            "DeepSpeed, FSDP1 and Megatron are not supported. To shard a model, use accelerate_configs/fsdp2.yaml."
        )
    if "WORLD_SIZE" not in os.environ and "ACCELERATE_USE_CPU" in os.environ and _launcher_set("MASTER_ADDR"):
        raise UsageError(f"`accelerate launch` was asked for several processes, but has not connected any. {FIX}")


def _launcher_set(variable: str) -> bool:
    """Whether the launcher has set this variable, as opposed to a cluster that sets it for every job."""
    try:
        process = psutil.Process()
        parent = process.parent()
        return parent is not None and variable in process.environ() and variable not in parent.environ()
    except psutil.Error:
        return False


@cache
def _prepare_to_exit() -> None:
    print_traceback = sys.excepthook

    def print_once(kind: Any, error: BaseException, traceback: Any) -> None:
        if should_print(error) is False:
            time.sleep(2)  # the launcher kills every rank when one exits, and another has yet to print
        else:
            print_traceback(kind, error, traceback)

    sys.excepthook = print_once
    atexit.register(_disconnect)


def _disconnect() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    # A sharded model keeps gloo's threads alive. They need the GIL to free the last message's tensors, and abort
    # the process if they ask for it once the interpreter has begun to shut down.
    time.sleep(0.5)
