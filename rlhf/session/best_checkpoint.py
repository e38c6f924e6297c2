"""Which checkpoint is the best. Each one holds the scores of those before it, so the logs are not needed for that."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.storage.checkpoint_format import Position


@dataclass
class CheckpointScores:
    by_iteration: dict[int, float] = field(default_factory=dict)  # all under the same reward
    # Iterations whose checkpoints are never deleted: the best under an earlier reward, and any whose score is lost.
    former: list[int] = field(default_factory=list)
    lost: list[int] = field(default_factory=list)

    def note(self, iteration: int, value: float | None) -> None:
        self.by_iteration.pop(iteration, None)
        if iteration and value is not None:  # the untrained model has no checkpoint
            self.by_iteration[iteration] = value

    def is_best(self, iteration: int) -> bool:
        return iteration == max(self.by_iteration, key=self.by_iteration.__getitem__, default=None)

    def best(self, found: list[Path]) -> Path | None:
        """Of equals, the earliest."""
        measured = {path: self.by_iteration.get(number) for number, path in _between_iterations(found).items()}
        known = {path: value for path, value in measured.items() if value is not None}
        return max(known, key=known.__getitem__, default=None)

    def worth_keeping(self, found: list[Path]) -> list[Path | None]:
        whole = _between_iterations(found)
        return [self.best(found), *map(whole.get, [*self.former, *self.lost])]

    def reset(self, found: list[Path]) -> None:
        """The reward has changed."""
        if best := self.best(found):
            self.former.append(Position.of(best).iteration)
        self.former += self.lost
        self.by_iteration, self.lost = {}, []

    def drop_deleted(self, found: list[Path], iteration: int) -> None:
        """`iteration` may be about to be saved."""
        kept = {iteration, *_between_iterations(found)}
        self.by_iteration = {number: value for number, value in self.by_iteration.items() if number in kept}

    def state_dict(self) -> dict[str, Any]:
        return {"by_iteration": sorted(self.by_iteration.items()), "former": self.former, "lost": self.lost}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.by_iteration = dict(state["by_iteration"])
        self.former, self.lost = state["former"], state["lost"]


def _between_iterations(found: list[Path]) -> dict[int, Path]:
    """Only these checkpoints hold weights that an evaluation has seen."""
    places = ((Position.of(path), path) for path in found)
    return {place.iteration: path for place, path in places if place.steps is None}
