"""A run's state ↔ its checkpoints."""

import logging
from collections.abc import Mapping
from pathlib import Path

from rlhf.errors import UsageError
from rlhf.training import checkpoints
from rlhf.training.setup import REWARD_CODE, Parts

log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, stateful: Mapping[str, checkpoints.Stateful], parts: Parts) -> None:
        self.stateful, self.parts = stateful, parts
        self._saved: tuple[int, bool] | None = None

    def save(self, iteration: int, reward_failed: bool = False) -> None:
        """Collective. If the reward failed, the run may be resumed with a mended one."""
        if self._saved in ((iteration, reward_failed), (iteration, True)):
            return
        folder, keep = self.parts.folder, self.parts.config.checkpoint.keep
        state = {"iteration": iteration, "fingerprints": self.parts.fingerprints, "reward_failed": reward_failed}
        state |= {name: part.state_dict() for name, part in self.stateful.items()}

        def write() -> None:
            folder.open(iteration)
            checkpoints.save(folder.checkpoints, iteration, state, keep)

        self.parts.policy.runtime.on_main(write)
        self._saved = iteration, reward_failed

    def restore(self, checkpoint: Path) -> int:
        """Returns the number of iterations done."""
        state, run, iterations = checkpoints.load(checkpoint), self.parts.folder.path, self.parts.config.iterations
        for name, fingerprint in self.parts.fingerprints.items():
            if state["fingerprints"][name] != fingerprint and not (name == REWARD_CODE and state["reward_failed"]):
                hint = " A loaded model is trained in place, so load it afresh." if name == "weights" else ""
                raise UsageError(
                    f"'{run}' holds a run that started from other {name}. "
                    f"Choose another output or, to resume, give the same as then.{hint}"
                )
        done: int = state["iteration"]
        if done > iterations:
            raise UsageError(f"'{run}' has done {done} iterations. Raise iterations, or change output.")
        for name, part in self.stateful.items():
            part.load_state_dict(state[name])
        self._saved = done, state["reward_failed"]
        log.info(f"Resuming after iteration {done}" + (": the training is finished." if done == iterations else "."))
        return done
