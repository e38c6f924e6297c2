"""`engine: vllm` starts its own servers, on loopback and on GPUs that the training does not use."""

import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from rlhf.config.engine import VllmSettings
from rlhf.errors import UsageError
from rlhf.inference.vllm.requirements import HOST, Requirements
from rlhf.redaction import MASK, redacted
from rlhf.runtime import hardware
from rlhf.runtime.janitor import ending_of
from rlhf.runtime.worker import environment_without_launcher

SHARED_GPU_MEMORY = 0.3  # the share that a server takes of a GPU on which the training runs too


def server_gpus(settings: VllmSettings, device_type: str, training_gpus: set[int]) -> list[int]:
    """Empty if the servers are to run without a GPU."""
    named = [hardware.named_device(f"cuda:{n}" if n.isdigit() else n, "vllm.devices") for n in settings.devices]
    if named or device_type != "cuda":
        return list(dict.fromkeys(device.index for device in named if device.type == "cuda"))
    if spare := sorted(set(range(torch.cuda.device_count())) - training_gpus):
        return spare
    raise UsageError(
        "engine 'vllm' needs a GPU that the training does not use. Launch fewer processes, use engine 'local', or name "
        "a GPU to share in vllm.devices."
    )


def gpus_by_server(gpus: list[int], tensor_parallel_size: int | None, attention_heads: int) -> list[list[int]]:
    size = tensor_parallel_size or math.gcd(len(gpus), attention_heads)
    if len(gpus) % size or (tensor_parallel_size and not gpus):
        raise UsageError(f"vllm.tensor_parallel_size ({size}) must divide the number of vLLM's GPUs ({len(gpus)}).")
    return [gpus[start : start + size] for start in range(0, len(gpus), size)] or [[]]


def find_executable(name: str) -> str:
    """A virtual environment's programs are found also if it has not been activated."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if found := shutil.which(name, path=path):
        return found
    raise UsageError(
        f"engine is 'vllm', but there is no program '{name}'. Run `pip install vllm`, or name it in vllm.executable."
    )


class OwnServers:
    """Their key is made up for this run, and is only ever in memory. Give `processes` to a janitor at once."""

    def __init__(self) -> None:
        self.key = secrets.token_hex(24)
        self.urls: list[str] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self._logs: list[Path] = []

    def start(
        self, needs: Requirements, settings: VllmSettings, gpus: list[int], shares_gpu: bool, folder: Path
    ) -> None:
        with socket.create_server((HOST, 0)) as reserved:
            port = reserved.getsockname()[1]
        arguments = [find_executable(settings.executable), *needs.arguments(port), "--disable-uvicorn-access-log"]
        arguments += ["--tensor-parallel-size", str(len(gpus))] if len(gpus) > 1 else []
        arguments += ["--gpu-memory-utilization", str(SHARED_GPU_MEMORY)] if shares_gpu else []
        variables = {"VLLM_API_KEY": self.key, "VLLM_HOST_IP": HOST, "VLLM_NO_USAGE_STATS": "1"}
        if gpus or settings.devices:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(
                visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus
            )
        log = folder / f"server-{port}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*arguments, *settings.flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment_without_launcher() | needs.variables | variables,
                start_new_session=True,  # Ctrl-C is for the run, and the server's workers can be ended as a group
            )
        self.processes.append(process)
        self.urls.append(f"http://{HOST}:{port}")
        self._logs.append(log)

    def obituary(self, needs_all: bool = False) -> str | None:
        """If none is left, or with `needs_all` if one has ended, this says why, and keeps its log from the janitor."""
        ended = [(how, log) for log, child in zip(self._logs, self.processes, strict=True) if (how := ending_of(child))]
        if not ended or (len(ended) < len(self.processes) and not needs_all):
            return None
        how, log = ended[0]
        text = redacted(log.read_text(errors="replace").replace(self.key, MASK))
        kept = log.parent.with_name(f"vllm-{log.name}")
        with suppress(OSError):
            kept.write_text(text)
        cause = re.search(r"\w*(Error|error): .{1,400}", text)  # the later errors only follow from the first
        return f"vLLM {how}{f' ({cause[0].strip()})' if cause else ''}. Its log is {kept}"
