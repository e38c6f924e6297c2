"""Decides what goes into a checkpoint, and which ones are kept. storage/checkpoint_format.py has the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlhf.runtime.processes import Runtime
from rlhf.session import checkpoint_format
from rlhf.session.best_checkpoint import CheckpointScores
from rlhf.session.checkpoint_format import Stateful
from rlhf.session.fingerprints import RunIdentity
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk
from rlhf.storage.migrations import State
from rlhf.storage.positions import Position, list_checkpoints


@dataclass
class CheckpointManager:
    """Every method that touches the disk is collective.

    The data's position, the schedule and all randomness follow from the iteration, so they need no state.
    """

    folder: RunFolder
    identity: RunIdentity
    keep: int  # how many of the newest checkpoints are kept
    runtime: Runtime

    def __post_init__(self) -> None:
        self.scores = CheckpointScores()
        self.pinned: Path | None = None  # a checkpoint that a pending evaluation needs
        self._components: dict[str, Stateful] = {"scores": self.scores}

    def register(self, **components: Stateful) -> None:
        """Adds components whose state is saved and loaded, each under its keyword."""
        self._components |= components

    def path(self, position: Position) -> Path:
        return self.folder.checkpoints / position.name

    def pin(self, iteration: int | None) -> None:
        """Protects this iteration's checkpoint from pruning, in place of the last one pinned. Iteration 0 has none."""
        self.pinned = self.path(Position(iteration)) if iteration else None

    def existing(self) -> list[Path]:
        return self.runtime.on_main(lambda: list_checkpoints(self.folder.checkpoints))

    def save(self, position: Position, extra: State) -> None:
        self.scores.drop_deleted(self.existing(), position.iteration)
        state = {"position": position._asdict(), **self._header(), **extra}
        state |= self.states()
        self.runtime.on_main(lambda: self.folder.sync_logs(position.iteration))
        checkpoint_format.save(self.path(position), state, self.runtime)
        self.prune(position.iteration)

    def states(self) -> dict[str, State]:
        return {name: component.state_dict() for name, component in self._components.items()}

    def load(self, state: State) -> None:
        for key in self._header():
            state[key]  # refuses a checkpoint that lacks the key now, and not later in the command that reads it
        for name, component in self._components.items():
            component.load_state_dict(state[name])
        self.scores.drop_deleted(self.existing(), Position.of_state(state).iteration)

    def _header(self) -> State:
        # The settings are stored as text, since a user's key could clash with the format's own, such as `$tensor`.
        return self.identity._asdict() | {"settings": json.dumps(self.folder.settings)}

    def prune(self, iteration: int) -> None:
        """Delete all but the newest, the best and the pinned one."""

        def delete() -> None:
            existing = list_checkpoints(self.folder.checkpoints)
            needed = [*self.scores.worth_keeping(existing), self.pinned]
            for path in existing[: -self.keep]:
                if path not in needed:
                    self.folder.open(iteration)
                    disk.remove_checkpoint(path)

        self.runtime.on_main(delete)

    @contextmanager
    def temporary(self, iteration: int) -> Iterator[Path]:
        """Saves a snapshot for the workers of a blocking evaluation, with only what they read, and then deletes it."""
        path = self.folder.checkpoints / f".snapshot-{iteration}.old"  # this name marks it as a leftover to delete
        state = {
            "optimizer": {"weights": self._components["optimizer"].state_dict()["weights"]},
            "hooks": self._components["hooks"].state_dict(),
            "fingerprints": self.identity.fingerprints,
        }
        self.runtime.on_main(lambda: self.folder.open(iteration - 1))
        checkpoint_format.save(path, state, self.runtime)
        try:
            yield path
        finally:
            if self.runtime.is_main:
                disk.clear_leftovers(self.folder.checkpoints)
