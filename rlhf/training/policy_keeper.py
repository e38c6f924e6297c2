"""What the checkpoints of a run with a reward have to do with its hooks, its evaluation workers and its reward."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf.errors import UsageError
from rlhf.training import checkpoints, disk
from rlhf.training.checkpoints import Position, State, Stateful
from rlhf.training.examiner import Examiner
from rlhf.training.health import RewardFailing
from rlhf.training.hosting import Host
from rlhf.training.keeper import Keeper, refuse_another_start
from rlhf.training.setup import Parts


class PolicyKeeper(Keeper):
    def __init__(self, stateful: Mapping[str, Stateful], parts: Parts, host: Host, examiner: Examiner) -> None:
        header: State = {"fingerprints": parts.fingerprints, "reward_fingerprints": parts.reward_fingerprints}
        header["stop_ids"] = sorted(parts.game.env.stop_ids)
        super().__init__(stateful, header, parts.folder, parts.config.checkpoint.keep, parts.policy.runtime)
        self.parts, self.host, self.examiner = parts, host, examiner

    def save_between_iterations(self, position: Position) -> None:
        """Nothing is saved of the untrained model, or of an update that a resumed run has yet to finish."""
        if position.iteration and position.steps is None:
            self.save(position)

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

    def _stamp(self, position: Position) -> object:
        """An evaluation or a stop may come with no training in between."""
        return position, self.examiner.last, self.examiner.pending, self.host.stopper.reason

    def _announce(self, event: str, iteration: int, *arguments: Any) -> None:
        self.host.fire(event, iteration, *arguments)

    def _save_after(self, error: BaseException, position: Position) -> None:
        self.examiner.close()  # the workers' memory and cores are better spent on saving
        self.save(position, reward_failed=isinstance(error, UsageError | RewardFailing))

    def _take_up(self, state: State, position: Position) -> bool:
        if "evaluation" not in state:
            self._make_up_from_the_log(position.iteration)
        self.folder.last_evaluation = self.examiner.last
        other = None if self.snapshot() == self.parts.checkpoint else self.snapshot()
        if other and (damage := self.runtime.on_main(lambda: checkpoints.damage(other))):
            self.examiner.give_up(position.iteration, f"its checkpoint is damaged ({damage})")
        return self.host.stopper.reason is not None

    def _make_up_from_the_log(self, done: int) -> None:
        """What a checkpoint without the entries `evaluation` and `stopping` does not say."""
        lines = self.runtime.on_main(lambda: self.folder.read("metrics.jsonl", done))
        self.examiner.last = max((line["iteration"] for line in lines if "eval/episodes" in line), default=-1)
        self.host.stopper.tokens = sum(round(line.get("episodes", 0) * line.get("length/mean", 0)) for line in lines)


def refuse_another_run(parts: Parts, state: State) -> None:
    """Unless these parts may go on from this checkpoint."""
    refuse_another_start(parts.folder, state, parts.fingerprints, parts.config.iterations, "iterations")
    if state["reward_failed"] or parts.config.allow_reward_edit:
        return
    for name, fingerprint in parts.reward_fingerprints.items():
        if state["reward_fingerprints"].get(name, fingerprint) != fingerprint:
            raise UsageError(
                f"'{parts.folder.path}' holds a run with another reward: {name} has changed. "
                "Choose another output, undo the change, or set allow_reward_edit to go on with it."
            )
