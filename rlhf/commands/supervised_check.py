"""The dry run of `rlhf sft`, `dpo`, `kto` and `train-reward` takes one step that changes nothing."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.commands.model_memory import (
    FRAGMENTATION,
    LIBRARY_BYTES,
    Estimate,
    Layout,
    ModelBytes,
    gradient_bytes,
    layout_for,
    logit_chunk_bytes,
    memory_report,
    whole_model_bytes,
)
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.supervised import RewardConfig, SupervisedConfig
from rlhf.config.training import CheckSettings
from rlhf.data.report import report as data_report
from rlhf.metrics.console import show_notices
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.models.loading import loaded_dtype
from rlhf.models.trainable_weights import set_trainable_weights, skeleton_with_adapter
from rlhf.rewards import trainable_model
from rlhf.runtime.budgets import MicroBatchSize
from rlhf.runtime.processes import Runtime
from rlhf.session.saved_models import with_saved_models
from rlhf.supervised.setup import Inputs, read_inputs
from rlhf.supervised.trainer import SupervisedTrainer

TIMED_CPU_EXAMPLES = 4  # enough to keep a CPU busy, whereas a GPU needs a whole batch


def check_supervised(config: SupervisedConfig, target: CheckSettings, scratch: Path) -> dict[str, Any]:
    """Collective: returns the report, as plain JSON values."""
    config = with_saved_models(config, None, scratch).model_copy(update={"push_to_hub": False})
    if target.no_weights:
        show_notices(True, config.progress)
        inputs = read_inputs(config, Runtime(RuntimeSettings(device="cpu", cpu_threads=config.cpu_threads)))
        return _report_without_weights(inputs, layout_for(config, target, None))
    trainer = SupervisedTrainer(config)
    runtime = trainer.task.runtime
    with runtime.failing_together():
        report = _report_without_weights(trainer.inputs, layout_for(config, target, runtime))
        checkpoint = trainer.session.setup.checkpoint
        return report | {"resumes_from": checkpoint and str(checkpoint), "seconds": _estimate_seconds(trainer)}


def _report_without_weights(inputs: Inputs, layout: Layout) -> dict[str, Any]:
    task = inputs.task
    name = task.config.data_setting
    lengths = [unit.length for unit in task.units(inputs.examples)]
    return data_report(inputs.data.given[name]) | {
        "setting": name,
        "training_examples": len(inputs.examples),
        "held_out_examples": len(inputs.held_out),
        "example_tokens": {"median": int(np.median(lengths)), "longest": max(lengths)},
        "first_example": task.texts_of(inputs.examples[0]),
        "iterations": inputs.schedule.steps,
        **memory_report(_estimate_memory(inputs, layout), layout),
    }


def _estimate_memory(inputs: Inputs, layout: Layout) -> Estimate:
    """docs/scaling.md gives the arithmetic. Every token of a micro-batch is taken to be in the loss."""
    task = inputs.task
    config = task.config
    source = task.source
    skeleton = skeleton_with_adapter(source, loaded_dtype(source.config, layout.dtype))
    if isinstance(config, RewardConfig):
        trainable_model.set_trainable(skeleton, config)
    else:
        set_trainable_weights(skeleton, config, config.seed)
    model = ModelBytes(skeleton, config, source.quantised, layout)
    held = {
        "libraries": LIBRARY_BYTES[layout.device],
        "model": (model.frozen + model.trained) / layout.shards + model.quantised,
        "optimiser": 2 * model.trained / layout.shards,
    }
    gradient = gradient_bytes(model.trained, layout)
    sizes = [unit.length * unit.sequences for unit in task.units(inputs.examples)]
    of_a_step = math.ceil(sum(sizes) / len(inputs.examples) * inputs.schedule.batch_size / layout.processes)
    micro_batch = MicroBatchSize(config.micro_batch_tokens, layout.device)
    spare = int(layout.device_bytes - sum(held.values()) - gradient) if layout.device == "cuda" else None
    micro_batch.fit(model.footprint.trained_token(config.gradient_checkpointing), spare)
    tokens = max(min(micro_batch.tokens, of_a_step), max(sizes))
    logits = 0 if isinstance(config, RewardConfig) else 3 * logit_chunk_bytes(model.footprint, tokens, layout)
    one_pass = tokens * model.activations_per_token + model.autocast_for_backward + logits
    stages = {"update": FRAGMENTATION[layout.device] * (model.gathered_in_update + one_pass + gradient)}
    if other := getattr(task, "other_source", None):  # it is gone before the optimiser has any state
        stages["reference"] = max(whole_model_bytes(other, layout) + logits - held["optimiser"], 0)
    whole = {name: int(size) for name, size in held.items()}, {name: int(size) for name, size in stages.items()}
    return Estimate(*whole, 3 * model.trained)


def _estimate_seconds(trainer: SupervisedTrainer) -> dict[str, float]:
    """Collective: time each kind of work on a few examples, and scale it by their tokens."""
    task = trainer.task
    schedule = trainer.schedule
    batch = schedule.batch(schedule.start + 1)
    is_cpu = task.runtime.device.type == "cpu"
    timed = batch[: TIMED_CPU_EXAMPLES * task.runtime.world_size] if is_cpu else batch
    evaluated = trainer.held_out[: len(timed)]
    stopwatch = Stopwatch()
    with stopwatch.time("begin"):
        task.begin(timed, evaluated)
    trainer.train_on(timed, learning_rate=0.0)  # it allocates, and on a GPU loads each kernel
    with stopwatch.time("step"):
        trainer.train_on(timed, learning_rate=0.0)
    with stopwatch.time("evaluation"):
        task.outputs(evaluated)

    def tokens(examples: list[Any]) -> int:
        return sum(unit.length * unit.sequences for unit in task.units(examples))

    measured = {"begin": [*timed, *evaluated], "step": timed, "evaluation": evaluated}
    seconds = {work: stopwatch.metrics[f"time/{work}"] / tokens(examples) for work, examples in measured.items()}
    training = tokens(trainer.examples)
    held_out = tokens(trainer.held_out)
    iteration = seconds["step"] * training * schedule.batch_size / schedule.size
    every = task.config.evaluation.every
    evaluations = 0 if every == 0 else 1 + math.ceil(schedule.steps / every if every else task.config.epochs)
    others = seconds["begin"] * (training + held_out) + evaluations * seconds["evaluation"] * held_out
    return {"iteration": iteration, "run": schedule.steps * iteration + others}
