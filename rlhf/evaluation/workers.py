"""This starts the evaluation workers, and rebuilds a checkpoint's policy inside each of them."""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from rlhf.config.base import as_list
from rlhf.config.model import CriticSettings
from rlhf.config.tree import Config
from rlhf.episode import Prompt
from rlhf.errors import UsageError, brief
from rlhf.evaluation.plan import LocalExecutor
from rlhf.evaluation.setup import EvaluationSetup, Hooks
from rlhf.evaluation.worker_pool import WorkerPool
from rlhf.hooks import state
from rlhf.hooks.events import EPISODE_EVENTS
from rlhf.hooks.interfaces import overrides
from rlhf.inference.local_engine import LocalEngine
from rlhf.metrics.console import show_notices
from rlhf.models.reference import InitialPolicy
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.models.trainable_weights import load_trained_weight
from rlhf.runtime import gpu_affinity, hardware
from rlhf.runtime.processes import Runtime
from rlhf.runtime.worker import Worker
from rlhf.session import checkpoint_format
from rlhf.utils.specs import name_of

log = logging.getLogger(__name__)

# A worker does not use these settings, and they may hold objects that are large or cannot be pickled.
TRAINING_ONLY: dict[str, Any] = {
    "prompts": [],
    "eval_prompts": None,
    "report_to": [],
    "critic": CriticSettings(),
    "algorithm": "ppo",
    "engine": "local",
    "max_staleness": 0,
}


class EvaluationWorkers(AbstractContextManager["EvaluationWorkers"]):
    """Starts the worker pool, and keeps what it takes to start another after `close`.

    Make it before the trainer changes the model, since a model that was given as an object is copied now.
    """

    def __init__(self, setup: EvaluationSetup, training: Sequence[Prompt], runtime: Runtime) -> None:
        config = setup.config
        named = [hardware.named_device(name, "evaluation.devices") for name in config.evaluation.devices]
        devices = list(islice(cycle(named or [runtime.device]), config.evaluation.worker_count))
        self._threads = _threads_per_worker(config, runtime, sum(device.type == "cpu" for device in devices))
        build = partial(_WorkerHandler, _pickle_inputs(setup, training), self._threads, "LOCAL_RANK" in os.environ)
        self._builders = [partial(build, device) for device in devices]
        self._pool: WorkerPool | None = None
        self.pool()

    def pool(self) -> WorkerPool:
        """The running pool. One is started if there is none."""
        if self._pool is None:
            self._pool = WorkerPool([Worker(builder, self._threads) for builder in self._builders])
        return self._pool

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None

    def __exit__(self, *_: object) -> None:
        self.close()


def _threads_per_worker(config: Config, runtime: Runtime, cpu_workers: int) -> int:
    """The workers get the cores that are left. Training keeps its threads, since their number changes its rounding."""
    cores = hardware.cores()
    shares_cpu = config.evaluation.parallel and runtime.device.type == "cpu"
    taken = torch.get_num_threads() * runtime.local_size if shares_cpu else 0
    threads = config.cpu_threads or max((cores - taken) // config.evaluation.worker_count, 1)
    if cpu_workers and taken > runtime.local_size and taken + cpu_workers * threads > cores:
        log.warning(
            f"The training's {taken} threads and the evaluation's {cpu_workers * threads} share {cores} cores, which "
            "slows both. Lower cpu_threads."
        )
    return threads


def _pickle_inputs(setup: EvaluationSetup, training: Sequence[Prompt]) -> bytes:
    """The config and prompts from which a worker sets itself up. It loads specs anew, and gets copies of objects."""
    pairs = zip(setup.config.callbacks, setup.hooks.callbacks, strict=True)
    callbacks = [entry for entry, callback in pairs if overrides(callback, *EPISODE_EVENTS)]
    config = setup.config.model_copy(update={"callbacks": callbacks, **TRAINING_ONLY})
    # Whether rewards get messages depends on the training prompts too, and one conversation settles that.
    conversation = list(islice((prompt for prompt in training if not isinstance(prompt.content, str)), 1))
    held_out = {name: env.prompts for name, env in setup.plan.envs.items()}
    try:
        return _pickle((config, held_out, conversation), "A setting or column")
    except UsageError:  # name the user's object that is at fault, if one is
        entries: list[Any] = [*config.reward, *config.evaluation.judges, *config.evaluation.evaluators]
        entries += [*config.connectors, *callbacks, *config.tools, *as_list(config.environment)]
        for part in [*(entry.spec for entry in entries), *config.reducers.values(), config.model, config.tokenizer]:
            _pickle(part, name_of(part))
        raise


def _pickle(value: Any, name: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(
            f"{name} cannot be copied to an evaluation worker ({brief(error)}). "
            "Give it by its spec, name or folder, so that each worker makes its own."
        ) from error


class _WorkerHandler:
    """Lives in a worker, and answers the pool's requests. It loads the same reference as the trainer does."""

    def __init__(self, pickled_inputs: bytes, threads: int, is_launched: bool, device: torch.device) -> None:
        config, held_out, conversation = cloudpickle.loads(pickled_inputs)
        precision = config.precision if device.type == config.device else "auto"
        config = config.model_copy(update={"precision": precision, "cpu_threads": threads})
        show_notices(False, False)  # the trainer has already shown the same notices
        runtime = Runtime(config, device)
        # A reward may find its GPU by LOCAL_RANK. Were it set earlier, Accelerate would take this for a training rank.
        if is_launched:
            os.environ["LOCAL_RANK"] = str(device.index or 0)
        if device.type == "cuda" and device.index:
            gpu_affinity.use_in_every_thread(device.index)
        with runtime.loading():
            setup = EvaluationSetup(config, Hooks.of(config), held_out)
            scorers = setup.scorers(conversation, runtime, with_judges=True)
            self.policy = TrainablePolicy(setup.source, config, runtime, has_critic=False)
            other = setup.reference and setup.reference.load(runtime)
            reference = other or InitialPolicy(self.policy.network, runtime.dtype, "memory")
            engine = LocalEngine(self.policy, config)
        runner = setup.runner(self.policy, engine, reference, *scorers)
        self.hooks = setup.hooks
        self.executor = LocalExecutor(runner, self.hooks.evaluators, runner.call)
        self.loaded: Path | None = None

    def __call__(self, snapshot: Path | None, *request: Any) -> Any:
        if snapshot and snapshot != self.loaded:
            self._load(snapshot)
        try:
            return self.executor.execute(*request)
        except AttributeError as error:
            if not any(error.obj is callback for callback in self.hooks.callbacks):
                raise
            raise UsageError(
                f"{brief(error)}, in an evaluation worker. A worker's copy of a callback gets only episode events, so "
                "set that up in __init__."
            ) from error

    def _load(self, snapshot: Path) -> None:
        saved = checkpoint_format.load(snapshot)
        if saved["fingerprints"]["weights"] != self.policy.fingerprint:
            raise UsageError(f"'{self.policy.model.name_or_path}' has changed since the run began. Put it back.")
        for name, weight in self.policy.module.actor.named_parameters("actor"):
            if weight.requires_grad:
                load_trained_weight(weight, name, saved["optimizer"]["weights"])
        state.restore(self.hooks.connectors, saved["hooks"]["connectors"][0])
        state.restore(self.hooks.callbacks, saved["hooks"]["callbacks"][0])
        self.loaded = snapshot
