"""Tracks which checkpoint has the best evaluation. Each one stores the earlier scores, so the logs are not needed."""

from dataclasses import dataclass, field
from pathlib import Path

from rlhf.storage.migrations import State
from rlhf.storage.positions import Position


@dataclass
class CheckpointScores:
    by_iteration: dict[int, float] = field(default_factory=dict)  # all under the same reward
    # The checkpoints of these iterations are never deleted.
    former: list[int] = field(default_factory=list)  # each was the best under an earlier reward
    lost: list[int] = field(default_factory=list)  # their scores are lost, so any may be the best

    def record(self, iteration: int, value: float | None) -> None:
        """Records an evaluation's score, in place of any earlier one of this iteration."""
        self.by_iteration.pop(iteration, None)
        if iteration and value is not None:  # the untrained model has no checkpoint
            self.by_iteration[iteration] = value

    def is_best(self, iteration: int) -> bool:
        return iteration == max(self.by_iteration, key=self.by_iteration.__getitem__, default=None)

    def best(self, checkpoints: list[Path]) -> Path | None:
        """Returns the checkpoint with the highest score. A tie goes to the earliest."""
        paths = _between_iterations(checkpoints)
        scored = (iteration for iteration in paths if iteration in self.by_iteration)
        best = max(scored, key=self.by_iteration.__getitem__, default=None)
        return None if best is None else paths[best]

    def worth_keeping(self, checkpoints: list[Path]) -> list[Path | None]:
        return [self.best(checkpoints), *map(_between_iterations(checkpoints).get, self.former + self.lost)]

    def reset(self, checkpoints: list[Path]) -> None:
        """Starts afresh after the reward has changed, and keeps the best checkpoint so far."""
        if best := self.best(checkpoints):
            self.former.append(Position.of(best).iteration)
        self.former += self.lost
        self.by_iteration = {}
        self.lost = []

    def drop_deleted(self, checkpoints: list[Path], iteration: int) -> None:
        """Forgets the scores that have no checkpoint, except that of `iteration`, which may be about to get one."""
        kept = {iteration, *_between_iterations(checkpoints)}
        self.by_iteration = {number: value for number, value in self.by_iteration.items() if number in kept}

    def state_dict(self) -> State:
        return {"by_iteration": sorted(self.by_iteration.items()), "former": self.former, "lost": self.lost}

    def load_state_dict(self, state: State) -> None:
        self.by_iteration = dict(state["by_iteration"])
        self.former = state["former"]
        self.lost = state["lost"]


def _between_iterations(checkpoints: list[Path]) -> dict[int, Path]:
    """By iteration, the checkpoints that were not saved in mid-update. Only their weights can have been evaluated."""
    return {Position.of(path).iteration: path for path in checkpoints if Position.of(path).steps is None}
