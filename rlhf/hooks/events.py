"""Telling the callbacks of an event, and hearing what they log and ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.hooks.interfaces import Callback
from rlhf.hooks.metrics_logger import Logged, MetricsLogger
from rlhf.hooks.reducers import BUILT_IN, Table

EPISODE_EVENTS = ("on_episode_start", "on_episode_step", "on_episode_end")


class CallbackOutput(NamedTuple):
    """From one process's callbacks."""

    logged: Logged
    stop: str | None


@dataclass(frozen=True)
class Audience:
    """The callbacks, and what they may look at."""

    callbacks: Sequence[Callback] = ()
    reducers: Table = field(default_factory=lambda: BUILT_IN)
    config: Any = None
    model: Any = None
    tokenizer: Any = None
    rank: int = 0


class RunContext:
    """What a callback is given. It is good only until the callback returns."""

    def __init__(self, audience: Audience, iteration: int, evaluating: bool = False, held_out: str = "") -> None:
        self.iteration, self.evaluating = iteration, evaluating
        self.held_out = held_out or None  # the name of the episode's set, if the sets have names
        self.config, self.model, self.tokenizer = audience.config, audience.model, audience.tokenizer
        self.rank = audience.rank
        self._callbacks, self._logger = audience.callbacks, MetricsLogger(audience.reducers)
        self._stop: str | None = None

    @property
    def output(self) -> Path:
        return Path(self.config.output)

    def log(self, key: str, value: Any, reduce: str = "mean", *, window: int | None = None, **options: Any) -> None:
        """Add a number, or several, to a figure of the next line. `options` go to the reducer."""
        self._logger.log(key, value, reduce, window=window, **options)

    def stop(self, reason: str = "") -> None:
        """Make the iteration that is under way the last."""
        self._stop = self._stop or str(reason) or "a callback asked for it"


def tell(run: RunContext, event: str, *arguments: Any) -> None:
    for callback in run._callbacks:
        getattr(callback, event)(run, *arguments)


def heard(run: RunContext) -> CallbackOutput:
    return CallbackOutput(run._logger.logged(), run._stop)
