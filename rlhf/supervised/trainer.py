"""The loop of the supervised trainers. An iteration is one optimiser step, and a `Task` says what its loss is."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from rlhf.config.supervised import DpoConfig, KtoConfig, RewardConfig, SftConfig, SupervisedConfig
from rlhf.errors import TrainingError
from rlhf.metrics.console import show_notices
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import Metrics, prefixed
from rlhf.optim.gradient_accumulation import GradientAccumulator
from rlhf.optim.optimizer import Optimizer, lr_factor
from rlhf.runtime import hardware
from rlhf.runtime.processes import Runtime
from rlhf.session import hub
from rlhf.session.branch import is_changed
from rlhf.session.result import Result
from rlhf.session.run_logger import Record
from rlhf.session.saved_models import with_saved_models
from rlhf.session.session import Loop, RunSession
from rlhf.session.settings_file import FirstArgument, with_overrides
from rlhf.storage.migrations import State
from rlhf.storage.positions import Position
from rlhf.supervised.setup import read_inputs, set_up

OVERFITTING_RATIO = 1.1  # a last held-out loss this many times the lowest gets a warning
OF_EACH_SET = ("loss", "loss_low", "loss_high", "accuracy", "accuracy_low", "accuracy_high", "prompts")


def sft(file: FirstArgument = None, /, **settings: Any) -> Result:
    """Tune a language model on answers. It takes the YAML file and the flags of `rlhf sft`."""
    return SupervisedTrainer(SftConfig(**with_overrides(file, settings))).run()


def dpo(file: FirstArgument = None, /, **settings: Any) -> Result:
    """Tune a language model on pairs. It takes the YAML file and the flags of `rlhf dpo`."""
    return SupervisedTrainer(DpoConfig(**with_overrides(file, settings))).run()


def kto(file: FirstArgument = None, /, **settings: Any) -> Result:
    """Tune a language model on thumbs. It takes the YAML file and the flags of `rlhf kto`."""
    return SupervisedTrainer(KtoConfig(**with_overrides(file, settings))).run()


def train_reward(file: FirstArgument = None, /, **settings: Any) -> Result:
    """Learn a reward model from pairs or thumbs. It takes the YAML file and the flags of `rlhf train-reward`."""
    return SupervisedTrainer(RewardConfig(**with_overrides(file, settings))).run()


class SupervisedTrainer:
    def __init__(self, config: SupervisedConfig) -> None:
        hardware.expect_varied_shapes()
        runtime = Runtime(config)
        with runtime.failing_together(), runtime.loading():
            show_notices(runtime.is_main, config.progress)
            self.inputs = read_inputs(with_saved_models(config, runtime), runtime)
            self.task = self.inputs.task
            self.examples = self.inputs.examples
            self.held_out = self.inputs.held_out
            self.schedule = self.inputs.schedule
            repository = runtime.on_main(lambda: hub.open_repository(config, config.output))
            setup = set_up(self.inputs, runtime)
            self.config = self.task.config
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
            self.session = RunSession(setup, runtime, lambda: self._steps_done, repository)
            self.session.checkpoints.register(optimizer=self.optimizer, task=self.task, trainer=self)
            if state := self._branch() or self.session.resume():
                self._steps_done = Position.of_state(state).steps

    def _branch(self) -> State | None:
        setup = self.session.setup
        if not (setup.branch and self.task.state_is_of_the_data and is_changed(setup.branch, setup.identity)):
            return self.session.branch()
        self.task.begin(self.examples, self.held_out)  # while the model is still the one that the parent started from
        return self.session.branch(own=["task"])

    def run(self) -> Result:
        return self.session.run(self._loop())

    def __iter__(self) -> Iterator[Metrics]:
        return self.session.drive(self._loop())

    def _loop(self) -> Loop:
        session = self.session
        session.start()
        self.task.begin(self.examples, self.held_out)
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
        schedule = self.schedule
        warmup = int(config.warmup_ratio * schedule.steps)
        factor = lr_factor(config.lr_scheduler_type, warmup, iteration - schedule.start - 1, schedule.steps)
        learning_rate = cast(float, config.learning_rate) * factor
        return {"epoch": schedule.epoch(iteration)} | self.train_on(schedule.batch(iteration), learning_rate)

    def train_on(self, examples: Sequence[Any], learning_rate: float) -> Metrics:
        """Collective: take one optimiser step."""
        task = self.task
        units = task.units(examples)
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
            **task.step_metrics(means),
            "grad_norm": norms and norms.policy,
            "learning_rate": learning_rate,
            "update/skipped": int(norms is None),
        }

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
            is_due = self.schedule.ends_an_epoch(iteration) or session.is_first(iteration) or session.is_last(iteration)
        else:
            is_due = session.is_due(every, iteration)
        if is_due and (concludes or session.last_evaluation != iteration):
            with session.callbacks.starting("on_evaluation_start", iteration):
                record = self._evaluate(iteration)
            session.record_evaluation(iteration, record)

    def _evaluate(self, iteration: int) -> Record:
        stopwatch = Stopwatch()
        with stopwatch.time("evaluation"):
            outputs = self.task.outputs(self.held_out)
            metrics = self.task.metrics(self.held_out, outputs) | {"overlap": self.inputs.overlap}
            metrics |= self._metrics_by_set(outputs)
            samples = self.task.samples(self.session.is_first(iteration), self.session.is_last(iteration))
        if self.session.is_last(iteration):
            self.session.health.warn(self.task.warnings(metrics) | self._overfitting_warning(metrics["loss"] or 0))
        return Record(prefixed("eval", metrics) | stopwatch.metrics, [{"split": "eval"} | sample for sample in samples])

    def _metrics_by_set(self, outputs: Sequence[Any]) -> Metrics:
        rows = self.inputs.data.held_out
        metrics: Metrics = {}
        for name in filter(None, rows.parts):
            own = [index for index, example in enumerate(self.held_out) if rows.set_of(example.row) == name]
            found = own and self.task.metrics([self.held_out[i] for i in own], [outputs[i] for i in own])
            metrics |= prefixed(name, {key: found[key] for key in OF_EACH_SET if found and key in found})
        return metrics

    def _overfitting_warning(self, loss: float) -> dict[str, str]:
        """A warning, by its topic, if this last held-out loss is well above the lowest."""
        lines = (line for line in self.session.logger.read("metrics.jsonl") if line.get("eval/loss") is not None)
        lowest, best = min(((line["eval/loss"], line["iteration"]) for line in lines), default=(loss, 0))
        if loss <= OVERFITTING_RATIO * lowest + 0.01:
            return {}
        remedy = "Lower learning_rate or epochs."
        if not self.session.is_first(best):
            remedy = "Lower epochs, or take that checkpoint with `rlhf export RUN --checkpoint best --output FOLDER`."
        return {"loss": f"The held-out loss has risen from {lowest:.3g} at iteration {best} to {loss:.3g}. {remedy}"}

    def state_dict(self) -> dict[str, Any]:
        return {"concluded": self._concluded, "schedule_start": self.schedule.start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._concluded = state["concluded"]
