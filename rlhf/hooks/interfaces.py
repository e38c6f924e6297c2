"""These are the classes that a user extends. Each method does nothing until it is overridden."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.episode import Episode, Observation

# Sampling ahead fires episodes' events on another thread. A callback must still need no lock of its own.
ONE_AT_A_TIME = threading.RLock()


@dataclass
class RunContext:
    """What a callback gets as `run`. It is good only until the callback returns."""

    iteration: int
    evaluating: bool
    held_out: str | None  # the name of the episode's set, if the held-out sets have names
    config: Any
    model: Any
    tokenizer: Any
    rank: int
    log: Callable[..., None]  # log(key, value, reduce="mean", *, window=None, **options) adds to a metric
    stop: Callable[..., None]  # stop(reason) makes the iteration that is under way the last

    @property
    def output(self) -> Path:
        return Path(self.config.output)


class Hook:
    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, text, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class Callback(Hook):
    """Through `run` it can log metrics and stop the training."""

    def on_run_start(self, run: RunContext) -> None:
        """After any checkpoint has been loaded."""

    def on_iteration_start(self, run: RunContext) -> None:
        """Before the sampling."""

    def on_episode_start(self, run: RunContext, episode: Episode) -> None:
        """The prompt has been through the connectors."""

    def on_episode_step(self, run: RunContext, episode: Episode) -> None:
        """After a turn. Its action and the observation that follows have been through the connectors."""

    def on_episode_end(self, run: RunContext, episode: Episode) -> None:
        """The episode has been scored, and its reward has been through the connectors."""

    def on_evaluation_start(self, run: RunContext) -> None:
        """Before the held-out episodes."""

    def on_evaluation_end(self, run: RunContext, metrics: Mapping[str, float | None]) -> None:
        """`run.iteration` is the one whose weights were measured."""

    def on_iteration_end(self, run: RunContext, metrics: Mapping[str, float | None]) -> None:
        """Before the iteration's line is written."""

    def on_checkpoint_start(self, run: RunContext) -> None:
        """Before any state is read."""

    def on_checkpoint_end(self, run: RunContext, path: Path) -> None:
        """The checkpoint is whole."""

    def on_run_end(self, run: RunContext) -> None:
        """The model has been saved."""


class Connector(Hook):
    """Each method gets what the connector before it returned. The last one's result goes into the episode."""

    # True lets every row be put through `observation` at start-up too, so that a bad one is found at once.
    rehearse = False

    def observation(self, observation: Observation, episode: Episode) -> Observation:
        """The prompt, each reply of an environment or tool and, once `episode.ending` is set, the whole."""
        return observation

    def action(self, text: str, episode: Episode) -> str:
        """A turn, as an environment and the rewards will read it. The tokens that are trained do not change."""
        return text

    def update(self, episodes: Sequence[Episode]) -> None:
        """Learn from a training batch, just before `reward`. Every process gets the episodes of all."""

    def reward(self, reward: float, episode: Episode) -> float:
        """What a valid episode is trained on."""
        return reward


class Reducer(Hook):
    """One is made for each key. A reducer that keeps nothing can be a plain function of the values instead."""

    def reduce(self, values: list[float]) -> float | Mapping[str, float | None] | None:
        """`values` are the finite ones that all processes have logged since the last call. There may be none."""
        raise NotImplementedError


def overrides(hook: Hook, *methods: str) -> bool:
    """Whether any of these methods does something."""
    bases = (Hook, Callback, Connector, Reducer)
    defaults = [vars(base).get(method) for base in bases for method in methods]
    return any(getattr(getattr(hook, method), "__func__", True) not in defaults for method in methods)
