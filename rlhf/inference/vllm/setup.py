"""This makes the engine of a run that samples with vLLM, and starts its servers if it has its own."""

import logging
import os
import re
import socket
import weakref
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import torch

from rlhf.config.engine import VLLM
from rlhf.config.tree import Config
from rlhf.errors import UsageError
from rlhf.inference.vllm import launch, weight_files
from rlhf.inference.vllm.api import Server, key_from
from rlhf.inference.vllm.engine import VllmEngine
from rlhf.inference.vllm.launch import OwnServers
from rlhf.inference.vllm.requirements import Requirements, lora_rank
from rlhf.models.loading import ModelSource
from rlhf.runtime.janitor import Janitor
from rlhf.runtime.processes import Runtime
from rlhf.utils.hosts import is_this_machine

log = logging.getLogger(__name__)

_engines: weakref.WeakSet[VllmEngine] = weakref.WeakSet()  # of this process


def requirements(
    source: ModelSource, config: Config, dtype: torch.dtype, device_type: str, tokens: int
) -> Requirements:
    rank = lora_rank(source, config)
    transfer = config.vllm.transfer
    can_use_nccl = not rank and device_type == "cuda" and find_spec("vllm") is not None
    if transfer == "nccl" and not can_use_nccl:
        raise UsageError(
            "vllm.transfer 'nccl' is for whole weights on CUDA, with vLLM installed beside rlhf. Set it to 'auto'."
        )
    for name, value in (("temperature", config.temperature), ("evaluation.temperature", config.evaluation.temperature)):
        if value and not 0.01 <= value <= 2:
            raise UsageError(f"{name} is {value:g}, and vLLM samples only from 0.01 to 2. Change it, or the engine.")
    port = (config.engine != VLLM and urlsplit(config.engine[0]).port) or 8000
    uses_nccl = can_use_nccl and transfer != "files"
    return Requirements(source, dtype, rank, config.max_staleness + 1, tokens, uses_nccl, port)


def vllm_engine(needs: Requirements, config: Config, runtime: Runtime) -> VllmEngine:
    """Collective. Servers of its own are only started, so that they load while the learner does. Call `connect`."""
    settings = config.vllm
    users_key = key_from(settings.api_key_env)
    _refuse_loopback_across_machines(config, runtime)
    training_gpus = set(runtime.gather(lambda: runtime.device.index or 0)) if runtime.device.type == "cuda" else set()
    others = [name for name in (config.reward_device, *config.evaluation.devices) if re.fullmatch(r"cuda:\d+", name)]
    training_gpus |= {torch.device(name).index for name in others}
    own = OwnServers() if config.engine == VLLM and runtime.is_main else None
    gpus = launch.server_gpus(settings, runtime.device.type, training_gpus) if config.engine == VLLM else []
    if training_gpus.intersection(gpus):  # NCCL refuses two ranks on one GPU
        needs = replace(needs, uses_nccl=False)

    with ExitStack() as resources:

        def prepare() -> tuple[Path, list[str], str | None]:
            folder, lock = weight_files.new_folder(_weights_parent(config))
            resources.callback(lock.release)
            try:
                if own:
                    _start(own, needs, config, gpus, training_gpus, folder)
            finally:
                resources.callback(Janitor(folder, own.processes if own else []).clean_up_now)
            return (folder, own.urls, own.key) if own else (folder, config.engine, None)

        folder, urls, key = runtime.on_main(prepare)
        _take_over(urls, needs)
        first = runtime.rank % len(urls)  # so that the processes' first groups do not all go to one server
        servers = [Server(url, key or users_key, settings.timeout) for url in urls[first:] + urls[:first]]
        engine = VllmEngine(servers, needs, settings, folder, runtime.is_main, own)
        engine.resources.push(resources.pop_all())
    _engines.add(engine)
    return engine


def _start(
    own: OwnServers, needs: Requirements, config: Config, gpus: list[int], training_gpus: set[int], folder: Path
) -> None:
    source = needs.source
    if not source.base:
        raise UsageError(
            "engine 'vllm' loads the model by its name, and this one has none. Save it, and give the folder."
        )
    heads = getattr(source.config.get_text_config(), "num_attention_heads", 1)
    for own_gpus in launch.gpus_by_server(gpus, config.vllm.tensor_parallel_size, heads):
        own.start(needs, config.vllm, own_gpus, not training_gpus.isdisjoint(own_gpus), folder)
    log.info(f"Starting vLLM, whose log is in {folder}")


def _weights_parent(config: Config) -> Path:
    """Not the run's folder, which exists only once the run has a result."""
    if config.vllm.weights_folder:
        return Path(config.vllm.weights_folder)
    output = Path(config.output or ".")
    beside = next(filter(Path.exists, output.parents))
    return beside if os.access(beside, os.W_OK) else output


def _refuse_loopback_across_machines(config: Config, runtime: Runtime) -> None:
    is_loopback = config.engine == VLLM or any(is_this_machine(urlsplit(url).hostname or "") for url in config.engine)
    if len(set(runtime.gather(socket.gethostname))) > 1 and is_loopback:
        raise UsageError(
            "The run is on several machines, and only one of them could reach a vLLM server on loopback. Start the "
            "servers yourself, and give engine their URLs with the machines' names."
        )


def _take_over(urls: list[str], needs: Requirements) -> None:
    """A notebook may still hold a trainer that has failed, which would keep its server from the run that resumes it."""
    for engine in list(_engines):
        if set(engine.urls) & set(urls) and not (engine.needs.lora_rank and needs.lora_rank):
            engine.close()
