"""What the checkpoints of a run with a reward have to do with its hooks, its evaluation workers and its reward."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from rlhf.errors import UsageError
from rlhf.evaluation.scheduler import EvaluationScheduler
from rlhf.metrics.changes import EPISODES, JUDGES, MARK, REWARD
from rlhf.rl.setup import RunSetup
from rlhf.session.callback_handler import CallbackHandler
from rlhf.session.checkpoint_manager import CheckpointManager, refuse_another_start
from rlhf.session.health import RewardFailing
from rlhf.session.reward_edits import edited, may_mend_a_reward, what_changes
from rlhf.session.run_logger import RunLogger
from rlhf.storage import checkpoint_format, disk
from rlhf.storage.checkpoint_format import Position, State, Stateful


class PolicyKeeper(CheckpointManager):
    def __init__(
        self, stateful: Mapping[str, Stateful], parts: RunSetup, host: CallbackHandler, examiner: EvaluationScheduler
    ) -> None:
        header: State = {"fingerprints": parts.fingerprints, "reward_fingerprints": parts.reward_fingerprints}
        header["stop_ids"] = sorted(parts.game.env.stop_ids)
        header["fingerprinted_stop_ids"] = sorted(parts.game.env.fingerprinted_stop_ids)
        super().__init__(stateful, header, parts.folder, parts.config.checkpoint.keep, parts.policy.runtime)
        self.parts, self.host, self.examiner = parts, host, examiner
        self.merits = examiner.merits  # a parallel evaluation's result comes only to the examiner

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
        checkpoint_format.save(path, state, self.runtime)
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
        if other and (damage := self.runtime.on_main(lambda: checkpoint_format.damage(other))):
            self.examiner.give_up(position.iteration, f"its checkpoint is damaged ({damage})")
        self._note_edits(edited(state["reward_fingerprints"], self.parts.reward_fingerprints), position)
        return self.host.stopper.reason is not None

    def _note_edits(self, names: list[str], position: Position) -> None:
        """See to it that nothing which has been measured is compared with what edited code will measure."""
        by_name = {name: what_changes(name, self.parts.player.names.rewards) for name in names}
        edits = list(dict.fromkeys(what for own in by_name.values() for what in own))
        changes = [*edits, *self.examiner.own_changes()]
        self.examiner.note_changes(changes, position.iteration)
        if REWARD in changes or EPISODES in changes:
            self.merits.start_afresh(self._found())
        scored = position.iteration + (position.steps is not None)
        journal = cast(RunLogger, self.stateful["journal"])
        journal.add({what + MARK: scored for what in edits if what != JUDGES}, [])
        if edits:
            text = (
                f"After iteration {scored}, {' and '.join(name for name in names if by_name[name])} changed. Scores "
                "from before and after that are not compared. `rlhf evaluate RUN` measures the gain anew."
            )
            self.examiner.health.warn({text: text})

    def _make_up_from_the_log(self, done: int) -> None:
        """What a checkpoint without the entries `evaluation` and `stopping` does not say."""
        lines = self.runtime.on_main(lambda: self.folder.read("metrics.jsonl", done))
        self.examiner.last = max((line["iteration"] for line in lines if "eval/episodes" in line), default=-1)
        self.host.stopper.tokens = sum(round(line.get("episodes", 0) * line.get("length/mean", 0)) for line in lines)


def refuse_another_run(parts: RunSetup, state: State) -> None:
    """Unless these parts may go on from this checkpoint."""
    refuse_another_start(parts.folder, state, parts.fingerprints, parts.config.iterations, "iterations")
    for name in edited(state["reward_fingerprints"], parts.reward_fingerprints):
        if not parts.config.allow_reward_edit and not (state["reward_failed"] and may_mend_a_reward(name)):
            raise UsageError(
                f"'{parts.folder.path}' holds a run with another reward: {name} has changed. "
                "Choose another output, undo the change, or set allow_reward_edit to go on with it."
            )
