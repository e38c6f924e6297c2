"""The loop of both trainers."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any, cast

import numpy as np

from rlhf.config.supervised import RewardConfig, SftConfig, SupervisedConfig
from rlhf.errors import TrainingError
from rlhf.metrics import console
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import Metrics
from rlhf.optim.gradient_accumulation import GradientAccumulator
from rlhf.optim.optimizer import Optimizer, lr_factor
from rlhf.runtime import hardware, interrupts
from rlhf.runtime.processes import Runtime
from rlhf.session.checkpoint_manager import CheckpointManager, refuse_another_start
from rlhf.session.health import HealthMonitor
from rlhf.session.result import Result, result_of
from rlhf.session.run_logger import RunLogger
from rlhf.session.tracking import BackgroundTracker, reporting_status
from rlhf.storage import checkpoint_format
from rlhf.storage.checkpoint_format import Position, Stateful
from rlhf.supervised.setup import set_up
from rlhf.utils.seeding import Stream, generator

log = logging.getLogger(__name__)

OVERFITTED = 1.1  # of the last held-out loss to the lowest


def sft(**settings: Any) -> Result:
    """Tune a language model on answers. The settings are the flags of `rlhf sft`."""
    return SupervisedTrainer(SftConfig(**settings)).run()


def train_reward(**settings: Any) -> Result:
    """Learn a reward model from pairs or thumbs. The settings are the flags of `rlhf train-reward`."""
    return SupervisedTrainer(RewardConfig(**settings)).run()


class SupervisedTrainer:
    def __init__(self, config: SupervisedConfig) -> None:
        hardware.expect_varied_shapes()
        self.runtime = runtime = Runtime(config)
        with runtime.together(), runtime.loading():
            self.parts = parts = set_up(config, runtime)
            self.config, self.task, self.folder = parts.task.config, parts.task, parts.folder
            self.batch_size = min(config.batch_size, len(parts.examples))
            self.iterations = math.ceil(round(config.epochs * len(parts.examples) / self.batch_size, 6))
            self.iteration = 0  # how many are done
            self.stages = 0  # of the next one, that are done: its step, and after the last step `conclude`
            self.optimizer = Optimizer(self.task.module, config.max_grad_norm, runtime)
            self.passes, self.health = (
                GradientAccumulator(self.task.module, self.optimizer),
                HealthMonitor(None, runtime.precision),
            )
            self.journal = RunLogger(
                self.folder, self.health, [BackgroundTracker(t, self.folder) for t in parts.trackers], runtime
            )
            stateful: dict[str, Stateful] = {"optimizer": self.optimizer, "task": self.task}
            stateful |= {"health": self.health, "journal": self.journal}
            header = {"fingerprints": parts.fingerprints, "stop_ids": list(self.task.stop_ids)}
            header["fingerprinted_stop_ids"] = list(self.task.fingerprinted_stop_ids)
            self.keeper = CheckpointManager(stateful, header, self.folder, config.checkpoint.keep, runtime)
            self._order = lru_cache(2)(self._shuffled)
            if parts.checkpoint:
                state = checkpoint_format.load(parts.checkpoint)
                refuse_another_start(self.folder, state, parts.fingerprints, self.iterations, "epochs")
                position = self.keeper.restore(state, self.iterations)
                self.iteration, self.stages = position.iteration, position.steps or 0
                self.journal.last_written = self.iteration

    def run(self) -> Result:
        with interrupts.caught():
            for _ in self:
                pass
        return result_of(self.config, self.journal, self.task.model, self.task.tokenizer, None)

    def __iter__(self) -> Iterator[Metrics]:
        progress = console.progress(self.iteration, self.iterations, self.config.progress and self.runtime.is_main)
        with closing(self.journal), reporting_status(self.journal.sinks), progress as show:
            with self.keeper.keeping_the_work(self._position):
                if self.journal.last_written < 0 and self._evaluation_is_due(0):
                    show(self.journal.write(0, self._evaluate(0), []))
            while self.iteration < self.iterations:
                with self.keeper.keeping_the_work(self._position):
                    metrics = self._iterate(self.iteration + 1, show)
                yield metrics
            with self.keeper.keeping_the_work(self._position):
                self._finish()

    def _iterate(self, iteration: int, show: Callable[[Metrics], None]) -> Metrics:
        journal, every, is_last = self.journal, self.config.checkpoint.every, iteration == self.iterations
        if self.stages < 1:
            journal.add(self._step(iteration), [])
            self.stages = 1
        if self.stages < 2 and is_last:
            journal.add(self.task.conclude(self.parts.examples), [])
            self.stages = 2
        if self._evaluation_is_due(iteration):
            journal.add(self._evaluate(iteration), [])
        self.iteration, self.stages = iteration, 0
        show(metrics := journal.write_iteration(iteration))
        self.keeper.note_evaluation(iteration, metrics)
        if every and (is_last or iteration % every == 0 or self.keeper.best_iteration == iteration):
            self.keeper.save(self._position())
        return metrics

    def _step(self, iteration: int) -> Metrics:
        config, task, examples, stopwatch = self.config, self.task, self.parts.examples, Stopwatch()
        warmup = int(config.warmup_ratio * self.iterations)
        factor = lr_factor(config.lr_scheduler_type, warmup, iteration - 1, self.iterations)
        rate, end = cast(float, config.learning_rate) * factor, iteration * self.batch_size
        with stopwatch.time("iteration"):
            places = (divmod(place, len(examples)) for place in range(end - self.batch_size, end))
            units = task.units([examples[self._order(epoch)[place]] for epoch, place in places])
            try:
                self.optimizer.discard_gradients()  # a loaded model may come with some
                count = sum(unit.items for unit in units)
                means = self.passes.backward(task.plans(units), lambda rows: task.loss([units[r] for r in rows]), count)
                norms = self.optimizer.step(rate)
            finally:
                self.optimizer.discard_gradients()
        line: Metrics = {"epoch": end / len(examples), **task.step_metrics(means)}
        line |= {"grad_norm": norms and norms.policy, "learning_rate": rate, "update/skipped": int(norms is None)}
        self.health.observe_update(line)
        return line | stopwatch.metrics

    def _shuffled(self, epoch: int) -> np.ndarray:
        chance = generator(self.config.seed, Stream.PROMPT_ORDER, epoch)
        _, groups = np.unique(self.task.groups(self.parts.examples), return_inverse=True)
        return np.lexsort((chance.permutation(len(groups)), chance.permutation(len(groups))[groups]))

    def _evaluation_is_due(self, iteration: int) -> bool:
        every, size, seen = self.config.evaluation.every, len(self.parts.examples), iteration * self.batch_size
        is_regular = seen % size < self.batch_size if every is None else every > 0 and iteration % every == 0
        return is_regular or (every != 0 and iteration == self.iterations)

    def _evaluate(self, iteration: int) -> Metrics:
        stopwatch = Stopwatch()
        with stopwatch.time("evaluation"):
            figures = self.task.evaluate(self.parts.held_out) | {"overlap": self.parts.overlap}
        figures["loss_low"] = figures["loss_low"] and max(figures["loss_low"], 0.0)
        if iteration == self.iterations:
            self.health.warn(self.task.verdicts(figures) | self._overfitting(figures["loss"] or 0))
        return {f"eval/{key}": value for key, value in figures.items()} | stopwatch.metrics

    def _overfitting(self, loss: float) -> dict[str, str]:
        lines = (line for line in self.journal.read("metrics.jsonl") if line.get("eval/loss") is not None)
        lowest, when = min(((line["eval/loss"], line["iteration"]) for line in lines), default=(loss, 0))
        remedy = (
            "Lower epochs, or take that checkpoint with `rlhf export RUN --checkpoint best --output FOLDER`."
            if when
            else ""
        )
        text = f"The held-out loss has risen from {lowest:.3g} at iteration {when} to {loss:.3g}. "
        return (
            {"loss": text + (remedy or "Lower learning_rate or epochs.")} if loss > OVERFITTED * lowest + 0.01 else {}
        )

    def _position(self) -> Position:
        return Position(self.iteration, self.stages or None)

    def _finish(self) -> None:
        if not any(line.get("grad_norm") is not None for line in self.journal.read("metrics.jsonl")):
            raise TrainingError("No gradient was finite, so no model was saved. Try precision 'fp32'.")
        self.keeper.prune(self.iteration)
        if self.runtime.on_main(self.folder.model_iteration) != self.iteration:
            write = self.task.writer()
            self.runtime.on_main(lambda: self.folder.save_model(self.iteration, "{}", write))
