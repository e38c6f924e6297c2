"""Checkpointing: what goes into a checkpoint, and which ones are kept. storage/checkpoint_format.py has the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhf.runtime.processes import Runtime
from rlhf.session.best_checkpoint import CheckpointScores
from rlhf.session.fingerprints import RunIdentity
from rlhf.session.run_folder import RunFolder
from rlhf.storage import checkpoint_format, disk
from rlhf.storage.checkpoint_format import Position, Stateful
from rlhf.storage.migrations import State


class CheckpointManager:
    """Every method that touches the disk is collective.

    The data's position, the schedule and all randomness follow from the iteration, so they need no state.
    """

    def __init__(self, folder: RunFolder, identity: RunIdentity, keep: int, runtime: Runtime) -> None:
        self.folder = folder
        self.identity = identity
        self.keep = keep
        self.runtime = runtime
        self.scores = CheckpointScores()
        self.pinned: Path | None = None  # a checkpoint that a pending evaluation needs
        self._components: dict[str, Stateful] = {"scores": self.scores}

    def register(self, **components: Stateful) -> None:
        """Checkpoints hold their state under these names."""
        self._components |= components

    def path(self, position: Position) -> Path:
        return self.folder.checkpoints / position.name

    def pin(self, iteration: int | None) -> None:
        """Keep the checkpoint of this iteration, and no longer the one pinned before. The untrained model has none."""
        self.pinned = self.path(Position(iteration)) if iteration else None

    def existing(self) -> list[Path]:
        return self.runtime.on_main(lambda: checkpoint_format.saved(self.folder.checkpoints))

    def save(self, position: Position, extra: State) -> None:
        self.scores.drop_deleted(self.existing(), position.iteration)
        state = {"position": position._asdict(), **self._header(), **extra}
        state |= {name: component.state_dict() for name, component in self._components.items()}

        def prepare() -> None:
            self.folder.open(position.iteration)
            self.folder.sync_logs()

        self.runtime.on_main(prepare)
        checkpoint_format.save(self.path(position), state, self.runtime)
        self.prune(position.iteration)

    def load(self, state: State) -> None:
        for key in self._header():
            state[key]  # only other commands read some of these, and a checkpoint that lacks one is refused now
        for name, component in self._components.items():
            component.load_state_dict(state[name])
        self.scores.drop_deleted(self.existing(), Position.of_state(state).iteration)

    def _header(self) -> State:
        # The settings are text, since a user's key may be one that the format gives a meaning.
        return self.identity._asdict() | {"settings": json.dumps(self.folder.settings)}

    def prune(self, iteration: int) -> None:
        """Delete all but the newest, the best and the pinned one."""

        def delete() -> None:
            existing = checkpoint_format.saved(self.folder.checkpoints)
            needed = [*self.scores.worth_keeping(existing), self.pinned]
            for path in existing[: -self.keep]:
                if path not in needed:
                    self.folder.open(iteration)
                    disk.remove(path)

        self.runtime.on_main(delete)

    @contextmanager
    def temporary(self, iteration: int) -> Iterator[Path]:
        """A checkpoint for workers that evaluate while the training waits. It has only what they read."""
        path = self.folder.checkpoints / f".snapshot-{iteration}.old"  # so that what a kill leaves is cleared away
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
