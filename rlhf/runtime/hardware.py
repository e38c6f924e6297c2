"""What this machine can do."""

import ctypes
import os
import platform

import psutil
import torch

from rlhf.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device_type(wanted: str) -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available["mps"] &= int(os.environ.get("WORLD_SIZE", 1)) == 1  # it has no collectives
    if wanted == "auto":
        return "cpu" if launcher_flag("ACCELERATE_USE_CPU") else next(name for name in available if available[name])
    if not available[wanted]:
        raise UsageError(f"device is '{wanted}', but torch {torch.__version__} finds none here. Set device to 'auto'.")
    return wanted


def named_device(name: str, setting: str) -> torch.device:
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    known += ["mps"] * torch.backends.mps.is_available()
    if name not in known:
        raise UsageError(f"{setting} is '{name}', but this machine has only {known}. Choose one of those, or 'auto'.")
    return torch.device(name)


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted != "auto":
        return wanted
    if (launched_with := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        return launched_with
    # Emulated bf16 is several times slower than fp32.
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def launcher_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def choose_threads(wanted: int | None) -> int:
    """`accelerate launch` sets OMP_NUM_THREADS to 1 unless told otherwise, which leaves a CPU's other cores idle."""
    under_launcher = "ACCELERATE_MIXED_PRECISION" in os.environ
    if wanted is None and under_launcher and os.environ.get("OMP_NUM_THREADS") == "1":
        return max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    return wanted or torch.get_num_threads()


def cores() -> int:
    """Physical ones that this process may use."""
    present = psutil.cpu_count(logical=False) or 1
    return min(present, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else present


def expect_varied_shapes() -> None:
    """oneDNN keeps a kernel for each of the last 1,024 shapes, which pins gigabytes of gaps in the heap.

    It reads these at the process's first product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def disable_cudnn_attention() -> None:
    """For the whole process. torch prefers it on an H100 or B200.

    It builds a plan for each new shape, of which an iteration has over 100, and has given wrong outputs
    (pytorch#193893) and NaN gradients (pytorch#196678).
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def keep_freed_memory(keep: bool) -> None:
    """By default glibc returns each large tensor to the kernel, and the next one pays a fault for every page.

    Not while models load: their weights would pin the gaps between them, which can add up to several models.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_mmap_max = -1, -3, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0 if keep else 2**15)
        mallopt(m_mmap_threshold, 2**17)
        mallopt(m_trim_threshold, 2**31 - 1)
