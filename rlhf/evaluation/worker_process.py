"""What an evaluation worker is given, and how it makes a checkpoint's policy from that."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import cloudpickle
import torch

from rlhf.config.base import as_list
from rlhf.config.model import CriticSettings
from rlhf.config.tree import Config
from rlhf.data.held_out import HeldOut
from rlhf.episode import Prompt
from rlhf.errors import UsageError, brief
from rlhf.evaluation.plan import InProcessExecutor
from rlhf.evaluation.setup import EvaluationSetup, Hooks
from rlhf.evaluation.worker_pool import WorkerPool
from rlhf.hooks import state
from rlhf.hooks.events import EPISODE_EVENTS
from rlhf.hooks.interfaces import overrides
from rlhf.inference.local_engine import LocalEngine
from rlhf.metrics.console import show_notices
from rlhf.models.reference import InitialPolicy
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.optim.optimizer import load_trained_weight
from rlhf.runtime import gpu_affinity, hardware
from rlhf.runtime.processes import Runtime
from rlhf.storage import checkpoint_format
from rlhf.utils.specs import name_of

log = logging.getLogger(__name__)


class EvaluationWorkers:
    """Make it before the model is changed. After `close`, `workers` starts them again."""

    def __init__(self, setup: EvaluationSetup, training: Sequence[Prompt], runtime: Runtime) -> None:
        config = setup.config
        count = config.evaluation.worker_count
        named = [hardware.named_device(name, "evaluation.devices") for name in config.evaluation.devices]
        self._devices = [named[number % len(named)] if named else runtime.device for number in range(count)]
        self._threads = _threads(config, runtime, sum(device.type == "cpu" for device in self._devices))
        self._brief = _brief(setup, training)
        self._workers: WorkerPool | None = None
        self.workers()

    def workers(self) -> WorkerPool:
        if self._workers is None:
            builder = partial(_Evaluating, self._brief, threads=self._threads, is_launched="LOCAL_RANK" in os.environ)
            builders = [partial(builder, device) for device in self._devices]
            self._workers = WorkerPool(builders, self._threads)
        return self._workers

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _threads(config: Config, runtime: Runtime, on_cpus: int) -> int:
    """The training keeps its threads, since their number changes its rounding."""
    cores, beside = hardware.cores(), config.evaluation.parallel and runtime.device.type == "cpu"
    taken = torch.get_num_threads() * runtime.local_size if beside else 0
    threads = config.cpu_threads or max((cores - taken) // config.evaluation.worker_count, 1)
    if on_cpus and taken > runtime.local_size and taken + on_cpus * threads > cores:
        log.warning(
            f"The training's {taken} threads and the evaluation's {on_cpus * threads} share {cores} cores, which slows "
            "both. Lower cpu_threads."
        )
    return threads


def _brief(setup: EvaluationSetup, training: Sequence[Prompt]) -> bytes:
    """Specs travel as text, and objects as copies."""
    config = setup.config
    pairs = zip(config.callbacks, setup.hooks.callbacks, strict=True)
    listening = [entry for entry, callback in pairs if overrides(callback, *EPISODE_EVENTS)]
    unused: dict[str, Any] = {"prompts": [], "eval_prompts": None, "report_to": [], "critic": CriticSettings()}
    unused |= {"algorithm": "ppo", "engine": "local"}
    own = config.model_copy(update=unused | {"callbacks": listening})
    # Whether rewards get messages depends on the training prompts too.
    conversation = list(islice((prompt for prompt in training if not isinstance(prompt.content, str)), 1))
    held_out = {name: env.prompts for name, env in setup.plan.envs.items()}
    try:
        return cloudpickle.dumps((own, held_out, conversation))
    except Exception as error:
        entries: list[Any] = [*own.reward, *own.evaluation.judges, *own.evaluation.evaluators]
        entries += [*own.connectors, *listening, *own.tools, *as_list(own.environment)]
        parts = [*(entry.spec for entry in entries), *own.reducers.values(), own.model, own.tokenizer]
        culprit = next((name_of(part) for part in parts if not _can_be_copied(part)), "A setting or column")
        raise UsageError(
            f"{culprit} cannot be copied to an evaluation worker ({brief(error)}). "
            "Give it by its spec, name or folder, so that each worker makes its own."
        ) from error


def _can_be_copied(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


class _Evaluating:
    """In a worker. Its reference is the starting model, as the trainer's is."""

    def __init__(self, brief: bytes, device: torch.device, threads: int, is_launched: bool) -> None:
        given: tuple[Config, HeldOut, list[Prompt]] = cloudpickle.loads(brief)
        config, held_out, conversation = given
        precision = config.precision if device.type == config.device else "auto"
        config = config.model_copy(update={"precision": precision, "cpu_threads": threads})
        show_notices(False, False)  # the trainer has said the same
        runtime = Runtime(config, device)
        # Only now, or Accelerate would take this process for a launched one. A reward may find its GPU by it.
        if is_launched:
            os.environ["LOCAL_RANK"] = str(device.index or 0)
        if device.type == "cuda" and device.index:
            gpu_affinity.use_in_every_thread(device.index)
        with runtime.loading():
            setup = EvaluationSetup(config, Hooks.of(config), held_out)
            scorers = setup.scorers(conversation, runtime, with_judges=True)
            self.policy = TrainablePolicy(setup.source, config, runtime, has_critic=False)
            reference = InitialPolicy(self.policy.network, runtime.dtype, "memory")
            engine = LocalEngine(self.policy, config)
        runner = setup.runner(self.policy, engine, reference, *scorers)
        self.hooks = setup.hooks
        self.executor = InProcessExecutor(runner, self.hooks.evaluators, runner.call)
        self.loaded: Path | None = None

    def __call__(self, snapshot: Path | None, method: str, *arguments: Any) -> Any:
        if snapshot and snapshot != self.loaded:
            self._load(snapshot)
        found = getattr(self.executor, method)
        try:
            return found(*arguments) if arguments else found
        except AttributeError as error:
            if not any(error.obj is callback for callback in self.hooks.callbacks):
                raise
            raise UsageError(
                f"{brief(error)}, in an evaluation worker. A worker's copy of a callback hears only of episodes, so "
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
