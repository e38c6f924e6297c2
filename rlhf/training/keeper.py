"""A run's state ↔ its checkpoints: what they hold, which are kept, and whose they are."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

from rlhf.errors import UsageError
from rlhf.training import checkpoints, disk
from rlhf.training.checkpoints import Position, State, Stateful
from rlhf.training.setup import Parts

log = logging.getLogger(__name__)


class Keeper:
    """Every method is collective."""

    def __init__(self, stateful: Mapping[str, Stateful], parts: Parts) -> None:
        self.stateful, self.parts, self.runtime, self.folder = stateful, parts, parts.policy.runtime, parts.folder
        self._saved: tuple[Position, bool] | None = None
        self._best = -math.inf

    def is_best(self, held_out_reward: float | None) -> bool:
        """Whether this beats every evaluation that has a checkpoint. Save one if it does."""
        best_before, self._best = self._best, max(self._best, -math.inf if held_out_reward is None else held_out_reward)
        return self._best > best_before

    def save(self, position: Position, reward_failed: bool = False) -> None:
        """If the reward failed, the run may be resumed with a mended one."""
        if self._saved in ((position, reward_failed), (position, True)):
            return
        state: State = {
            "position": position._asdict(),
            "fingerprints": self.parts.fingerprints,
            "reward_fingerprints": self.parts.reward_fingerprints,
            "reward_failed": reward_failed,
            "stop_ids": sorted(self.parts.env.stop_ids),
        }
        state |= {name: part.state_dict() for name, part in self.stateful.items()}

        def prepare() -> None:
            self.folder.open(position.iteration)
            self.folder.sync_logs()

        self.runtime.on_main(prepare)
        checkpoints.save(self.folder.checkpoints / position.name, state, self.runtime)
        self._saved = position, reward_failed
        self.prune(position.iteration)

    def prune(self, iteration: int) -> None:
        def remove_the_rest() -> None:
            found = checkpoints.saved(self.folder.checkpoints)
            best = checkpoints.best(found, self.folder.held_out_rewards(iteration))
            for path in found[: -self.parts.config.checkpoint.keep]:
                if path != best:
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
            part.load_state_dict(state[name])
        self._saved = position, state["reward_failed"]
        self._best = self.runtime.on_main(lambda: self._best_saved(done))
        where = f"within iteration {done + 1}" if underway else f"after iteration {done}"
        log.info(f"Resuming {where}" + (": the training is finished." if done == iterations else "."))
        return done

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
