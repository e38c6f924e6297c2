"""This chooses the device, precision and thread count for this machine, and tunes its native libraries."""

import ctypes
import os
import platform

import psutil
import torch

from rlhf.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device_type(requested: str) -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if world_size() > 1:
        available["mps"] = False  # it has no collectives
    if requested == "auto":
        return "cpu" if launcher_flag("ACCELERATE_USE_CPU") else next(filter(available.get, available))
    if not available[requested]:
        raise UsageError(
            f"device is '{requested}', but torch {torch.__version__} finds none here. Set device to 'auto'."
        )
    return requested


def named_device(name: str, setting: str) -> torch.device:
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        known.append("mps")
    if name not in known:
        raise UsageError(f"{setting} is '{name}', but this machine has only {known}. Choose one of those, or 'auto'.")
    return torch.device(name)


def choose_precision(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    if (launched_with := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        return launched_with
    # Emulated bf16 is several times slower than fp32.
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def autocast(device: torch.device, dtype: torch.dtype, caches_casts: bool = True) -> torch.autocast:
    is_half = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_half else None, is_half, caches_casts)


def world_size() -> int:
    """How many ranks the launcher has started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def local_world_size() -> int:
    """How many of them are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def launcher_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def choose_threads(requested: int | None) -> int:
    """`accelerate launch` sets OMP_NUM_THREADS to 1 unless told otherwise, which leaves a CPU's other cores idle."""
    under_launcher = "ACCELERATE_MIXED_PRECISION" in os.environ
    if requested is None and under_launcher and os.environ.get("OMP_NUM_THREADS") == "1":
        return max(cores() // local_world_size(), 1)
    return requested or torch.get_num_threads()


def cores() -> int:
    """The number of physical cores that this process may use."""
    present = psutil.cpu_count(logical=False) or 1
    return min(present, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else present


def expect_varied_shapes() -> None:
    """Shrinks oneDNN's cache of kernels. Its default of 1,024 shapes pins gigabytes of gaps in the heap.

    oneDNN reads these variables at the process's first matmul.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def disable_cudnn_attention() -> None:
    """Turns cuDNN's attention off for the whole process. torch prefers it on an H100 or B200.

    It builds a plan for each new shape, of which an iteration has over 100, and has given wrong outputs
    (pytorch#193893) and NaN gradients (pytorch#196678).
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def keep_freed_memory(keep: bool) -> None:
    """By default glibc returns each large tensor to the kernel, and the next one pays a fault for every page.

    Pass False while models load: their weights would pin the gaps between them, which can add up to several models.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold = -1
        m_mmap_threshold = -3
        m_mmap_max = -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0 if keep else 2**15)
        mallopt(m_mmap_threshold, 2**17)
        mallopt(m_trim_threshold, 2**31 - 1)
