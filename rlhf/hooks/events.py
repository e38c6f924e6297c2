"""This calls one rank's callbacks, and collects what they log and whether they ask to stop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf.episode import Episode
from rlhf.hooks.interfaces import ONE_AT_A_TIME, Callback, RunContext
from rlhf.hooks.metrics_logger import Logged, MetricsLogger
from rlhf.hooks.reducers import BUILT_IN, Table

EPISODE_EVENTS = ("on_episode_start", "on_episode_step", "on_episode_end")


class CallbackOutput(NamedTuple):
    logged: Logged
    stop_reason: str | None


class CallbackSetup(NamedTuple):
    """The callbacks, and the objects of the run that they may look at."""

    callbacks: Sequence[Callback] = ()
    reducers: Table = BUILT_IN
    config: Any = None
    model: Any = None
    tokenizer: Any = None
    rank: int = 0


class EventDispatcher:
    """Sends the events of one iteration or evaluation to the callbacks."""

    def __init__(self, setup: CallbackSetup, iteration: int, evaluating: bool = False, held_out: str = "") -> None:
        self._callbacks, reducers, config, model, tokenizer, rank = setup
        self._logger = MetricsLogger(reducers)
        self._held_back: dict[tuple[int, int], Logged] = {}  # by turn and episode number
        self._stop_reason: str | None = None
        self.run = RunContext(
            iteration, evaluating, held_out or None, config, model, tokenizer, rank, self._log, self._stop
        )

    def fire(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            with ONE_AT_A_TIME:
                getattr(callback, event)(self.run, *arguments)

    def fire_in_any_order(self, event: str, episode: Episode) -> None:
        """For an event whose time depends on the environment's. What it logs is held back until `settle`."""
        logger = self._logger
        self._logger = MetricsLogger(logger.table)
        try:
            self.fire(event, episode)
            self._held_back[len(episode.turn_lengths), episode.id.number] = self._logger.logged()
        finally:
            self._logger = logger

    def settle(self) -> None:
        """Log what was held back, turn by turn and by episode number, since a reducer may depend on the order."""
        self._logger.merge(logged for _, logged in sorted(self._held_back.items()))
        self._held_back = {}

    def _log(self, *arguments: Any, **keywords: Any) -> None:
        self._logger.log(*arguments, **keywords)

    def output(self) -> CallbackOutput:
        return CallbackOutput(self._logger.logged(), self._stop_reason)

    def _stop(self, reason: str = "") -> None:
        self._stop_reason = self._stop_reason or str(reason) or "a callback asked for it"
