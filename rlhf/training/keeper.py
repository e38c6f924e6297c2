"""A run's state ↔ its checkpoints: what they hold, which are kept, and whose they are."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rlhf.errors import UsageError
from rlhf.training import checkpoints, disk
from rlhf.training.checkpoints import Position, State, Stateful
from rlhf.training.examiner import Examiner
from rlhf.training.hosting import Host
from rlhf.training.setup import Parts

log = logging.getLogger(__name__)


class Keeper:
    """Every method is collective."""

    def __init__(self, stateful: Mapping[str, Stateful], parts: Parts, host: Host, examiner: Examiner) -> None:
        self.stateful, self.parts, self.runtime, self.folder = stateful, parts, parts.policy.runtime, parts.folder
        self.host, self.examiner = host, examiner
        self.best_iteration: int | None = None  # its evaluation beat every one that has a checkpoint
        self._saved: tuple[object, bool] | None = None
        self._best = -math.inf

    def note_held_out_reward(self, iteration: int, reward: float | None) -> None:
        if reward is not None and reward > self._best:
            self.best_iteration, self._best = iteration, reward

    def _stamp(self, position: Position) -> object:
        """What tells two checkpoints apart. An evaluation or a stop may come with no training in between."""
        return position, self.examiner.last, self.examiner.pending, self.host.stopper.reason

    def save_between_iterations(self, position: Position) -> None:
        """Nothing is saved of the untrained model, or of an update that a resumed run has yet to finish."""
        if position.iteration and position.steps is None:
            self.save(position)

    def save(self, position: Position, reward_failed: bool = False) -> None:
        """If the reward failed, the run may be resumed with a mended one."""
        if self._saved in ((self._stamp(position), reward_failed), (self._stamp(position), True)):
            return
        self.host.fire("on_checkpoint_start", position.iteration)
        state: State = {
            "position": position._asdict(),
            "fingerprints": self.parts.fingerprints,
            "reward_fingerprints": self.parts.reward_fingerprints,
            "reward_failed": reward_failed,
            "stop_ids": sorted(self.parts.game.env.stop_ids),
        }
        state |= {name: part.state_dict() for name, part in self.stateful.items()}

        def prepare() -> None:
            self.folder.open(position.iteration)
            self.folder.sync_logs()

        self.runtime.on_main(prepare)
        checkpoints.save(self.folder.checkpoints / position.name, state, self.runtime)
        self._saved = self._stamp(position), reward_failed
        self.prune(position.iteration)
        self.host.fire("on_checkpoint_end", position.iteration, self.folder.checkpoints / position.name)

    def snapshot(self) -> Path | None:
        """The checkpoint of the pending evaluation. The untrained model needs none."""
        return self.folder.checkpoints / Position(self.examiner.pending).name if self.examiner.pending else None

    @contextmanager
    def lent(self, iteration: int) -> Iterator[Path]:
        """For workers that evaluate while the training waits: only what they read, and only for that long."""
        path = self.folder.checkpoints / f".snapshot-{iteration}.old"  # so that what a kill leaves is cleared away
        weights = {"weights": self.stateful["optimizer"].state_dict()["weights"]}
        state = {"optimizer": weights, "hooks": self.host.state_dict(), "fingerprints": self.parts.fingerprints}
        self.runtime.on_main(lambda: self.folder.open(iteration - 1))
        checkpoints.save(path, state, self.runtime)
        try:
            yield path
        finally:
            if self.runtime.is_main:
                disk.clear_leftovers(self.folder.checkpoints)

    def prune(self, iteration: int) -> None:
        def remove_the_rest() -> None:
            found = checkpoints.saved(self.folder.checkpoints)
            best = checkpoints.best(found, self.folder.held_out_rewards(iteration))
            for path in found[: -self.parts.config.checkpoint.keep]:
                if path not in (best, self.snapshot()):
                    self.folder.open(iteration)
                    disk.remove(path)

        self.runtime.on_main(remove_the_rest)

    def restore(self, checkpoint: Path) -> int:
        """Returns the number of iterations done."""
        state = checkpoints.load(checkpoint)
        position, iterations = Position(**state["position"]), self.parts.config.iterations
        done, underway = position.iteration, position.steps is not None
        refuse_another_run(self.parts, state)
        for name, part in self.stateful.items():
            if name in state:
                part.load_state_dict(state[name])
        if "evaluation" not in state:
            self._make_up_from_the_log(done)
        self.folder.last_evaluation = self.examiner.last
        self._saved = self._stamp(position), state["reward_failed"]
        other = None if self.snapshot() == checkpoint else self.snapshot()
        if other and (damage := self.runtime.on_main(lambda: checkpoints.damage(other))):
            self.examiner.give_up(done, f"its checkpoint is damaged ({damage})")
        self._best = self.runtime.on_main(lambda: self._best_saved(done))
        finished = done == iterations or (self.host.stopper.reason and not underway)
        where = f"within iteration {done + 1}" if underway else f"after iteration {done}"
        log.info(f"Resuming {where}" + (": the training is finished." if finished else "."))
        return done

    def _make_up_from_the_log(self, done: int) -> None:
        """What a checkpoint without the entries `evaluation` and `stopping` does not say."""
        lines = self.runtime.on_main(lambda: self.folder.read("metrics.jsonl", done))
        self.examiner.last = max((line["iteration"] for line in lines if "eval/episodes" in line), default=-1)
        self.host.stopper.tokens = sum(round(line.get("episodes", 0) * line.get("length/mean", 0)) for line in lines)

    def _best_saved(self, done: int) -> float:
        rewards = self.folder.held_out_rewards(done)
        best = checkpoints.best(checkpoints.saved(self.folder.checkpoints), rewards)
        return -math.inf if best is None else rewards[Position.of(best).iteration]


def refuse_another_run(parts: Parts, state: State) -> None:
    """Unless these parts may go on from this checkpoint."""
    run, (done, steps) = parts.folder.path, Position(**state["position"])
    if done + (steps is not None) > parts.config.iterations:
        more = "" if steps is None else " and a part of the next"
        raise UsageError(f"'{run}' has done {done} iterations{more}. Raise iterations, or change output.")
    for name, fingerprint in parts.fingerprints.items():
        if state["fingerprints"].get(name, fingerprint) != fingerprint:
            hint = " A loaded model is trained in place, so load it afresh." if name == "weights" else ""
            raise UsageError(
                f"'{run}' holds a run that started from other {name}. "
                f"Choose another output or, to resume, give the same as then.{hint}"
            )
    if state["reward_failed"] or parts.config.allow_reward_edit:
        return
    for name, fingerprint in parts.reward_fingerprints.items():
        if state["reward_fingerprints"].get(name, fingerprint) != fingerprint:
            raise UsageError(
                f"'{run}' holds a run with another reward: {name} has changed. "
                "Choose another output, undo the change, or set allow_reward_edit to go on with it."
            )
