"""The loop of the supervised trainers. An iteration is one optimiser step, and a `Task` says what its loss is."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import numpy as np

from rlhf.config.supervised import DpoConfig, KtoConfig, RewardConfig, SftConfig, SupervisedConfig
from rlhf.errors import TrainingError
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import Metrics, prefixed
from rlhf.optim.gradient_accumulation import GradientAccumulator
from rlhf.optim.optimizer import Optimizer, lr_factor
from rlhf.runtime import hardware
from rlhf.runtime.processes import Runtime
from rlhf.session import hub
from rlhf.session.result import Result
from rlhf.session.run_logger import Record
from rlhf.session.session import Loop, RunSession
from rlhf.storage.checkpoint_format import Position
from rlhf.supervised.setup import set_up
from rlhf.utils.seeding import Stream, generator

OVERFITTING_RATIO = 1.1  # a last held-out loss this many times the lowest gets a warning


def sft(**settings: Any) -> Result:
    """Tune a language model on answers. The settings are the flags of `rlhf sft`."""
    return SupervisedTrainer(SftConfig(**settings)).run()


def dpo(**settings: Any) -> Result:
    """Tune a language model on pairs. The settings are the flags of `rlhf dpo`."""
    return SupervisedTrainer(DpoConfig(**settings)).run()


def kto(**settings: Any) -> Result:
    """Tune a language model on thumbs. The settings are the flags of `rlhf kto`."""
    return SupervisedTrainer(KtoConfig(**settings)).run()


def train_reward(**settings: Any) -> Result:
    """Learn a reward model from pairs or thumbs. The settings are the flags of `rlhf train-reward`."""
    return SupervisedTrainer(RewardConfig(**settings)).run()


class SupervisedTrainer:
    def __init__(self, config: SupervisedConfig) -> None:
        hardware.expect_varied_shapes()
        runtime = Runtime(config)
        with runtime.failing_together(), runtime.loading():
            repository = runtime.on_main(lambda: hub.open_repository(config, config.output))
            self.task, self.examples, self.held_out, self._overlap, setup = set_up(config, runtime)
            self.config = self.task.config
            self.batch_size = min(config.batch_size, len(self.examples))
            self.optimizer = Optimizer(self.task.module, config, runtime)
            self.accumulator = GradientAccumulator(
                self.task.module,
                [self.task.model],
                self.optimizer,
                self.task.micro_batch,
                self.config.gradient_checkpointing,
            )
            self._steps_done: int | None = None  # 1 between an iteration's step and its end, and otherwise None
            self._concluded = 0  # the iteration after which `Task.conclude` last ran
            self._epoch_order = lru_cache(2)(self._shuffle)  # a batch may span two epochs
            self.session = RunSession(setup, runtime, lambda: self._steps_done, repository)
            self.session.checkpoints.register(optimizer=self.optimizer, task=self.task, trainer=self)
            if state := self.session.resume():
                self._steps_done = Position.of_state(state).steps

    def run(self) -> Result:
        return self.session.run(self._loop())

    def __iter__(self) -> Iterator[Metrics]:
        return self.session.drive(self._loop())

    def _loop(self) -> Loop:
        session = self.session
        session.start()
        self.task.begin()
        if self._steps_done is None:
            self._conclude_and_evaluate(session.iteration)
        for iteration in session.iterations():
            if self._steps_done is None:  # a run that was stopped in an evaluation has taken its step
                with session.timed(), session.callbacks.starting("on_iteration_start", iteration):
                    session.record(Record(self._step(iteration)))
                self._steps_done = 1
            self._conclude_and_evaluate(iteration)
            self._steps_done = None
            metrics = session.finish_iteration()
            self._conclude_and_evaluate(iteration)  # a callback may have made it the last just now
            session.save_if_due()
            yield metrics
        self._conclude_and_evaluate(session.iteration)  # and so may one of the checkpoint's events
        session.save_if_due()
        if not any(line.get("grad_norm") is not None for line in session.logger.read("metrics.jsonl")):
            raise TrainingError("No gradient was finite, so no model was saved. Try precision 'fp32'.")
        session.save_model(self.task.writer)

    def _step(self, iteration: int) -> Metrics:
        config = self.config
        task = self.task
        iterations = self.session.setup.iterations
        factor = lr_factor(config.lr_scheduler_type, int(config.warmup_ratio * iterations), iteration - 1, iterations)
        learning_rate = cast(float, config.learning_rate) * factor
        seen = iteration * self.batch_size
        positions = (divmod(index, len(self.examples)) for index in range(seen - self.batch_size, seen))
        units = task.units([self.examples[self._epoch_order(epoch)[index]] for epoch, index in positions])
        loss_terms = sum(unit.loss_terms for unit in units)
        shortest = min(range(len(units)), key=lambda row: units[row].length)
        with self.optimizer.fresh_gradients():
            with task.in_step(units):
                means = self.accumulator.backward(
                    lambda: task.micro_batches(units),
                    lambda rows: task.loss([units[row] for row in rows]),
                    loss_terms,
                    shortest,
                )
            norms = self.optimizer.step(learning_rate)
        return {
            "epoch": seen / len(self.examples),
            **task.step_metrics(means),
            "grad_norm": norms and norms.policy,
            "learning_rate": learning_rate,
            "update/skipped": int(norms is None),
        }

    def _shuffle(self, epoch: int) -> np.ndarray:
        """The examples' indices, with the groups in random order, and each group's members too."""
        rng = generator(self.config.seed, Stream.PROMPT_ORDER, epoch)
        _, groups = np.unique(self.task.groups(self.examples), return_inverse=True)
        return np.lexsort((rng.permutation(len(groups)), rng.permutation(len(groups))[groups]))

    def _conclude_and_evaluate(self, iteration: int) -> None:
        """Each of the two happens only if it is due, and has not happened at this iteration yet."""
        session = self.session
        concludes = session.is_last(iteration) and self._concluded != iteration
        if concludes:
            conclusion = self.task.conclude(self.examples)
            self._concluded = iteration
            if iteration > session.iteration:
                session.record(Record(conclusion))
            elif conclusion:  # the iteration's own line has been written
                session.logger.write(iteration, conclusion, [])
        every = self.config.evaluation.every
        if every is None:
            ends_an_epoch = iteration * self.batch_size % len(self.examples) < self.batch_size
            is_due = ends_an_epoch or session.is_last(iteration)
        else:
            is_due = session.is_due(every, iteration)
        if is_due and (concludes or session.last_evaluation != iteration):
            with session.callbacks.starting("on_evaluation_start", iteration):
                record = self._evaluate(iteration)
            session.record_evaluation(iteration, record)

    def _evaluate(self, iteration: int) -> Record:
        stopwatch = Stopwatch()
        with stopwatch.time("evaluation"):
            metrics = self.task.evaluate(self.held_out) | {"overlap": self._overlap}
            samples = self.task.samples(iteration, self.session.is_last(iteration))
        if self.session.is_last(iteration):
            self.session.health.warn(self.task.warnings(metrics) | self._overfitting_warning(metrics["loss"] or 0))
        return Record(prefixed("eval", metrics) | stopwatch.metrics, [{"split": "eval"} | sample for sample in samples])

    def _overfitting_warning(self, loss: float) -> dict[str, str]:
        """A warning, by its topic, if this last held-out loss is well above the lowest."""
        lines = (line for line in self.session.logger.read("metrics.jsonl") if line.get("eval/loss") is not None)
        lowest, best = min(((line["eval/loss"], line["iteration"]) for line in lines), default=(loss, 0))
        if loss <= OVERFITTING_RATIO * lowest + 0.01:
            return {}
        remedy = "Lower learning_rate or epochs."
        if best:
            remedy = "Lower epochs, or take that checkpoint with `rlhf export RUN --checkpoint best --output FOLDER`."
        return {"loss": f"The held-out loss has risen from {lowest:.3g} at iteration {best} to {loss:.3g}. {remedy}"}

    def state_dict(self) -> dict[str, Any]:
        return {"concluded": self._concluded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._concluded = state["concluded"]
