"""`RunSession` takes a run from its start to its saved model: run folder, logging, checkpoints, signals, callbacks.

A trainer writes its loop as a generator, and gives it to `RunSession.drive`. Every method is collective.
"""

import logging
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from rlhf.config.training import FolderSettings, StopSettings
from rlhf.errors import UsageError
from rlhf.hooks.events import CallbackSetup
from rlhf.hooks.interfaces import Hook
from rlhf.inference.engine import rounding_error
from rlhf.metrics import console
from rlhf.metrics.selection import selection_score
from rlhf.metrics.summary import Metrics
from rlhf.runtime import interrupts
from rlhf.runtime.processes import Runtime
from rlhf.runtime.trackers import Tracker
from rlhf.session import checkpoint_format, hub
from rlhf.session.branch import Branch, state_to_load
from rlhf.session.callback_handler import CallbackHandler
from rlhf.session.checkpoint_manager import CheckpointManager
from rlhf.session.early_stopping import EarlyStopping
from rlhf.session.fingerprints import RunIdentity, write_fingerprints
from rlhf.session.health import HealthMonitor, RewardFailing
from rlhf.session.history import write_history
from rlhf.session.model_folder import write_model
from rlhf.session.result import Result, build_result
from rlhf.session.resume import refuse_another_run
from rlhf.session.run_folder import RunFolder
from rlhf.session.run_logger import Record, RunLogger
from rlhf.storage.migrations import State
from rlhf.storage.positions import Position
from rlhf.storage.run_files import command_of

log = logging.getLogger(__name__)

Loop = Generator[Metrics, None, None]  # it yields each iteration's line


class SessionSetup(NamedTuple):
    config: FolderSettings  # with every default resolved
    iterations: int
    folder: RunFolder
    checkpoint: Path | None  # the one to resume from
    branch: Branch | None  # what a run that has no checkpoint of its own starts from
    trained_hashes: Collection[int]  # of the prompts that this run or an earlier stage trains on
    identity: RunIdentity
    trackers: Sequence[Tracker]
    callbacks: CallbackSetup
    connectors: Sequence[Hook] = ()
    algorithms: Sequence[Hook] = ()
    stop_when: StopSettings = StopSettings()
    invalid_reward_patience: int | None = None


class RunSession:
    def __init__(
        self, setup: SessionSetup, runtime: Runtime, steps_done: Callable[[], int | None], repository: str | None = None
    ) -> None:
        """`steps_done` returns the optimiser steps done in the current update, or None between updates.

        `repository` is the one on the hub to which the model is uploaded.
        """
        self.setup = setup
        self.runtime = runtime
        self.folder = setup.folder
        self.iteration = 0  # how many iterations are done
        self.origin = Position(0)  # where a branch began, until it is resumed. No checkpoint is saved there
        self.last_evaluation = -1  # the last iteration whose evaluation has been recorded
        self.health = HealthMonitor(setup.invalid_reward_patience, rounding_error(runtime.dtype, runtime.device.type))
        self.logger = RunLogger(setup.folder, self.health, setup.trackers, runtime)
        self.early_stopping = EarlyStopping(setup.stop_when, setup.iterations, runtime)
        self.callbacks = CallbackHandler(
            setup.callbacks, setup.connectors, setup.algorithms, self.early_stopping, runtime
        )
        self.checkpoints = CheckpointManager(setup.folder, setup.identity, setup.config.checkpoint.keep, runtime)
        self.checkpoints.register(
            health=self.health, logger=self.logger, hooks=self.callbacks, stopping=self.early_stopping
        )
        self._steps_done = steps_done
        self._repository = repository
        self._show: Callable[[Metrics], None] = lambda _: None
        self._saved: tuple[object, bool] | None = None  # the newest checkpoint's `_contents` and `reward_failed`
        self._has_started = False
        self._has_ended = False
        self._has_fingerprints = False

    @property
    def position(self) -> Position:
        return Position(self.iteration, self._steps_done())

    @property
    def is_finished(self) -> bool:
        return self._steps_done() is None and self.is_last(self.iteration)

    def is_last(self, iteration: int) -> bool:
        has_stopped = not self.is_first(iteration) and self.early_stopping.reason is not None
        return iteration == self.setup.iterations or has_stopped

    def is_due(self, every: int, iteration: int) -> bool:
        return every > 0 and (iteration % every == 0 or self.is_last(iteration) or self.is_first(iteration))

    def is_first(self, iteration: int) -> bool:
        """Whether this iteration's evaluation is the one that the later ones are compared with."""
        return iteration == self.origin.iteration

    def branch(self, own: Collection[str] = ()) -> State | None:
        """Load the parent's checkpoint, if this is a branch without one of its own. Returns the state.

        The components named in `own` keep the state that they have.
        """
        setup = self.setup
        if setup.branch is None:
            return None
        state = state_to_load(setup.branch, setup.identity, setup.iterations, self.checkpoints.states(), own)
        self.checkpoints.load(state)
        self.origin = Position.of_state(state)
        self.iteration = self.origin.iteration
        log.info(f"Branching from {setup.branch.checkpoint}")
        return state

    def resume(self) -> State | None:
        """Load the checkpoint, if there is one, into the registered components. Returns its state."""
        if self.setup.checkpoint is None:
            return None
        state = checkpoint_format.load(self.setup.checkpoint)
        refuse_another_run(self.folder, state, self.setup.identity, self.setup.iterations)
        self.checkpoints.load(state)
        position = Position.of_state(state)
        done, steps = position
        self.iteration = self.logger.last_written = done
        self.last_evaluation = self.folder.last_evaluation = state["last_evaluation"]
        self._saved = self._contents(position), state["reward_failed"]
        if steps is not None:
            log.info(f"Resuming within iteration {done + 1}.")
        else:
            log.info(f"Resuming after iteration {done}{': the training is finished' if self.is_last(done) else ''}.")
        return state

    def run(self, loop: Loop) -> Result:
        """Drive the loop to its end."""
        with interrupts.caught():
            for _ in self.drive(loop):
                pass
        stopped = self.early_stopping.reason if self.iteration < self.setup.iterations else None
        callbacks = self.setup.callbacks
        return build_result(self.setup.config, self.logger, callbacks.model, callbacks.tokenizer, stopped)

    def drive(self, loop: Loop) -> Iterator[Metrics]:
        """Yield what the loop yields. The caller's own code runs in between, and there a signal acts as usual."""
        is_visible = self.setup.config.progress and self.runtime.is_main
        with (
            self.logger.running(lambda: self._has_ended),
            closing(loop),
            console.progress(self.iteration, self.setup.iterations, is_visible) as self._show,
        ):
            while True:
                with self._saving_on_stop(loop):
                    line = next(loop, None)
                    if self.is_finished:  # save the model before the last yield, since the caller may break there
                        next(loop, None)
                    self.callbacks.stop_if_asked()
                if line is None:
                    return
                yield line

    @contextmanager
    def _saving_on_stop(self, loop: Loop) -> Iterator[None]:
        """Save a checkpoint when a signal or an error stops the run, if every rank has stopped at the same point."""
        with interrupts.caught(), self.runtime.failing_together():
            try:
                yield
            except BaseException as error:
                vars(error)["rlhf_run"] = self.folder.path  # the command line says how to resume
                loop.close()  # it may hold workers, whose memory and cores are better spent on saving
                if self.runtime.stopped_cleanly(error) and self.position != self.origin:
                    self._save(reward_failed=isinstance(error, UsageError | RewardFailing))
                    log.warning(f"Stopped, and saved {self.checkpoints.path(self.position)}")
                raise

    def start(self) -> None:
        """A loop begins with this, also when it is entered again after a `break`."""
        if not self._has_started:
            self._has_started = True
            self.callbacks.fire("on_run_start", self.iteration)
            self.callbacks.stop_if_asked()

    def iterations(self) -> Iterator[int]:
        """Yields the numbers of the remaining iterations. A run's first is 1."""
        while not self.is_finished:
            yield self.iteration + 1

    @contextmanager
    def timed(self, *stages: str) -> Iterator[None]:
        """Adds the block's seconds to `time/iteration` and to each `time/STAGE`. The sum carries over a resume."""
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            keys = [f"time/{stage}" for stage in ("iteration", *stages)]
            self.record(Record({key: (self.logger.metrics.get(key) or 0) + seconds for key in keys}))

    def record(self, record: Record) -> None:
        """Adds metrics and samples to the current iteration's line."""
        self.logger.add(record)

    def record_evaluation(self, iteration: int, record: Record) -> None:
        """Logs an evaluation. That of the current iteration joins its line, and any other gets a line of its own."""
        line = self.callbacks.finish_line("on_evaluation_end", iteration, record.metrics)
        trained_for = 0 if self.is_first(iteration) else iteration  # a branch's first model is not its own either
        self.early_stopping.check_evaluation(trained_for, line)
        is_supervised = command_of(self.folder.settings) != "train"
        self.checkpoints.scores.record(trained_for, selection_score(line, is_supervised))
        self.last_evaluation = iteration
        if iteration > self.iteration:
            self.record(Record(line, record.samples))
        else:
            self._show(self.logger.write(iteration, line, record.samples))

    def finish_iteration(self) -> Metrics:
        """Count the iteration as done, and write its line."""
        self.iteration += 1
        failing = self.health.observe_update(self.logger.metrics)
        line = self.callbacks.finish_line("on_iteration_end", self.iteration, self.logger.metrics)
        line = self.logger.write_iteration(self.iteration, line)
        self._show(line)
        if failing:
            raise RewardFailing(f"{failing} Fix that, and resume with output '{self.folder.path}'.")
        if not self._has_fingerprints:
            self.runtime.on_main(lambda: write_fingerprints(self.folder, self.setup.identity))
            self.runtime.on_main(lambda: write_history(self.folder, self.setup.trained_hashes))
            self._has_fingerprints = True
        return line

    def save_if_due(self) -> None:
        """Saves a checkpoint every `checkpoint.every` iterations, after the last, and at the best evaluation so far."""
        every = self.setup.config.checkpoint.every
        if self.is_due(every, self.iteration) or (every and self.checkpoints.scores.is_best(self.iteration)):
            self.save()

    def save(self) -> None:
        """Saves a checkpoint, except of the untrained model or of an update that a resumed run has yet to finish."""
        if self.position != self.origin and self._steps_done() is None:
            self._save(reward_failed=False)

    def _save(self, reward_failed: bool) -> None:
        """Saves unless the newest checkpoint is the same. With `reward_failed`, a resume may change the reward."""
        position = self.position
        contents = self._contents(position)
        if self._saved in ((contents, reward_failed), (contents, True)):
            return
        self.callbacks.fire("on_checkpoint_start", self.iteration)
        self.checkpoints.save(position, {"reward_failed": reward_failed, "last_evaluation": self.last_evaluation})
        self._saved = self._contents(position), reward_failed
        self.callbacks.fire("on_checkpoint_end", self.iteration, self.checkpoints.path(position))

    def _contents(self, position: Position) -> object:
        """What tells two checkpoints apart. An evaluation or a stop may come with no training in between."""
        return position, self.last_evaluation, self.checkpoints.pinned, self.early_stopping.reason

    def save_model(self, make_writer: Callable[[], Callable[[Path], None]]) -> None:
        """End the run. It does only what is missing, so a run that was stopped at its very end can be finished later.

        `make_writer` gathers the weights, and gives the function with which the main process writes them.
        """
        self.checkpoints.prune(self.iteration)
        if self.runtime.on_main(self.folder.model_iteration) != self.iteration:
            write = make_writer()

            def save() -> None:
                self.folder.open(self.iteration)
                write_model(
                    self.folder.model, self.folder.path, self.iteration, self.callbacks.connectors_state(), write
                )

            self.runtime.on_main(save)
        self.callbacks.stop_if_asked()
        if not self._has_ended:
            self._has_ended = True
            self.callbacks.fire("on_run_end", self.iteration)
            if repository := self._repository:
                self.runtime.on_main(lambda: hub.upload(self.folder.model, repository, self.iteration))
