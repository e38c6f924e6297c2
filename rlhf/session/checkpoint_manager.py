"""A run's state ↔ its checkpoints: what they hold, which are kept, and whose they are."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf.errors import UsageError
from rlhf.metrics.summary import Metrics
from rlhf.runtime import interrupts
from rlhf.runtime.processes import Runtime
from rlhf.session.fingerprints import write_fingerprints
from rlhf.session.run_folder import RunFolder
from rlhf.storage import checkpoint_format, disk
from rlhf.storage.best_checkpoint import CheckpointScores, merit, stored_merits
from rlhf.storage.checkpoint_format import Position, State, Stateful
from rlhf.storage.run_files import command_of

log = logging.getLogger(__name__)


class CheckpointManager:
    """Every method is collective. `header` is what each checkpoint says of its run, besides the state."""

    def __init__(
        self, stateful: Mapping[str, Stateful], header: State, folder: RunFolder, keep: int, runtime: Runtime
    ) -> None:
        self.stateful, self.header, self.folder, self.keep, self.runtime = stateful, header, folder, keep, runtime
        self.best_iteration: int | None = None  # its evaluation beat every one that has a checkpoint
        self.merits = CheckpointScores()
        self._command = command_of(folder.settings)
        self._saved: tuple[object, bool] | None = None
        self._best = -math.inf
        self._has_described = False

    def note_evaluation(self, iteration: int, line: Metrics) -> None:
        """Call it with each iteration's line, once that is written."""
        if not self._has_described:
            self.runtime.on_main(lambda: write_fingerprints(self.folder, self.header))
            self._has_described = True
        if (found := merit(line, self._command)) is not None:
            self.merits.note(iteration, found)
            if found > self._best:
                self.best_iteration, self._best = iteration, found

    @contextmanager
    def keeping_the_work(self, position: Callable[[], Position]) -> Iterator[None]:
        """Save a checkpoint when a signal or an error stops the run, if every process has come to the same point."""
        with interrupts.caught(), self.runtime.together():
            try:
                yield
            except BaseException as error:
                vars(error)["rlhf_run"] = self.folder.path  # the command line says how to go on
                if self.runtime.stopped_cleanly(error) and position() != Position(0):
                    self._save_after(error, position())
                    log.warning(f"Stopped, and saved {self.folder.checkpoints / position().name}")
                raise

    def save(self, position: Position, reward_failed: bool = False) -> None:
        """If the reward failed, the run may be resumed with a mended one."""
        if self._saved in ((self._stamp(position), reward_failed), (self._stamp(position), True)):
            return
        self._announce("on_checkpoint_start", position.iteration)
        state: State = {"position": position._asdict(), **self.header, "reward_failed": reward_failed}
        state |= {name: part.state_dict() for name, part in self.stateful.items()}
        self.merits.forget_the_deleted(self._found(), position.iteration)
        state["merits"] = self.merits.state_dict()

        def prepare() -> None:
            self.folder.open(position.iteration)
            self.folder.sync_logs()

        self.runtime.on_main(prepare)
        checkpoint_format.save(self.folder.checkpoints / position.name, state, self.runtime)
        self._saved = self._stamp(position), reward_failed
        self.prune(position.iteration)
        self._announce("on_checkpoint_end", position.iteration, self.folder.checkpoints / position.name)

    def prune(self, iteration: int) -> None:
        def remove_the_rest() -> None:
            found = checkpoint_format.saved(self.folder.checkpoints)
            needed = [*self.merits.worth_keeping(found), self.snapshot()]
            for path in found[: -self.keep]:
                if path not in needed:
                    self.folder.open(iteration)
                    disk.remove(path)

        self.runtime.on_main(remove_the_rest)

    def restore(self, state: State, iterations: int) -> Position:
        position = Position(**state["position"])
        for name, part in self.stateful.items():
            if name in state:
                part.load_state_dict(state[name])
        self.merits.load_state_dict(self.runtime.on_main(lambda: stored_merits(state, self.folder.path, self._command)))
        has_stopped = self._take_up(state, position)
        self._saved = self._stamp(position), state["reward_failed"]
        done, underway = position.iteration, position.steps is not None
        if best := self.merits.best(self._found()):
            self._best = self.merits.by_iteration[Position.of(best).iteration]
        finished = done == iterations or (has_stopped and not underway)
        where = f"within iteration {done + 1}" if underway else f"after iteration {done}"
        log.info(f"Resuming {where}" + (": the training is finished." if finished else "."))
        return position

    def _found(self) -> list[Path]:
        return self.runtime.on_main(lambda: checkpoint_format.saved(self.folder.checkpoints))

    # A run with hooks and evaluation workers has more to do in these.

    def snapshot(self) -> Path | None:
        """A checkpoint that an evaluation still needs."""
        return None

    def _stamp(self, position: Position) -> object:
        """What tells two checkpoints apart."""
        return position

    def _announce(self, event: str, iteration: int, *arguments: Any) -> None:
        pass

    def _save_after(self, error: BaseException, position: Position) -> None:
        self.save(position)

    def _take_up(self, state: State, position: Position) -> bool:
        """Once the state is loaded. Returns whether the run was stopped early."""
        return False


def refuse_another_start(
    folder: RunFolder, state: State, fingerprints: Mapping[str, str], iterations: int, setting: str
) -> None:
    """Unless a run of this length, which `setting` sets, may go on from this checkpoint."""
    run, (done, steps) = folder.path, Position(**state["position"])
    if done + (steps is not None) > iterations:
        more = "" if steps is None else " and a part of the next"
        raise UsageError(f"'{run}' has done {done} iterations{more}. Raise {setting}, or change output.")
    for name, fingerprint in fingerprints.items():
        if state["fingerprints"].get(name, fingerprint) != fingerprint:
            hint = " A loaded model is trained in place, so load it afresh." if name == "weights" else ""
            raise UsageError(
                f"'{run}' holds a run that started from other {name}. "
                f"Choose another output or, to resume, give the same as then.{hint}"
            )
