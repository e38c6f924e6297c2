"""The rollouts seam: an iteration's number in, its scored episodes out. The trainer does not see how they are made."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, cast

from rlhf.config.tree import Config
from rlhf.data.prompts import prompt_order
from rlhf.env.text import TextEnv
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import TrainingError
from rlhf.hooks.events import CallbackSetup, EventDispatcher
from rlhf.inference.engine import PolicyWeights
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import mean
from rlhf.rewards.shaping import RewardedEpisode, assign_rewards, by_group, is_flat
from rlhf.rollout.runner import Rollout, RolloutRunner
from rlhf.rollout.spec import RolloutSpec
from rlhf.utils.isolation import isolated
from rlhf.utils.seeding import Stream, generator

LARGEST_MISMATCH = 0.1  # nats a token between an engine and the learner. Rounding in bf16 gives about 0.02


class Experience(NamedTuple):
    rollout: Rollout  # all that was sampled
    rewarded: list[RewardedEpisode]  # those of its episodes that are fit to train on
    trained: list[RewardedEpisode]  # those that are trained on. Resampling may have replaced some groups
    seconds: dict[str, float]  # by stage, as metrics


class Rollouts(ABC):
    """Every method but `close` is collective."""

    @abstractmethod
    def next(self, iteration: int) -> Experience:
        """The first iteration is 1."""

    @abstractmethod
    def sync_weights(self, version: int) -> None:
        """Give the engine the policy's weights, which have now had this many iterations of training."""

    @abstractmethod
    def close(self) -> None:
        """Close the engine. It may be called again."""


class SynchronousRollouts(Rollouts):
    """In step with the learner: an iteration is sampled once the one before it has been trained on."""

    def __init__(self, spec: RolloutSpec, callbacks: CallbackSetup, config: Config) -> None:
        self.spec = spec
        self._callbacks = callbacks
        self._config = config
        self._version: int | None = None
        self._close_engine = weakref.finalize(self, spec.engine.close)

    def next(self, iteration: int) -> Experience:
        """Resampling is the dynamic sampling of Yu et al. 2025.

        Its prompts are drawn apart from the usual order, so that the position in the data follows from the iteration.
        """
        config = self._config
        env = self.spec.env
        wanted = config.batch_size // cast(int, config.group_size)
        stopwatch = Stopwatch()

        def roll_out(episodes: list[Episode]) -> Rollout:
            return RolloutRunner(self.spec, EventDispatcher(self._callbacks, iteration), stopwatch).run(episodes)

        rollout = roll_out(fresh_episodes(env, iteration, config))
        rewarded = assign_rewards(rollout.episodes, config)
        for round in range(config.resample_rounds):
            missing = wanted - sum(not is_flat(group) for group in by_group(rewarded))
            if missing <= 0:
                break
            draws = generator(config.seed, Stream.RESAMPLING, iteration, round)
            rows = draws.choice(len(env), missing, replace=missing > len(env)).tolist()
            rollout += roll_out(_groups(env, rows, iteration, len(rollout.episodes), config))
            rewarded = assign_rewards(rollout.episodes, config)
        if not self.spec.engine.shares_weights:
            self.spec.policy.runtime.attempt(lambda: self._refuse_another_policy(rollout))
        groups = sorted(by_group(rewarded), key=is_flat)[:wanted]
        trained = sorted(chain(*groups), key=lambda item: item.episode.id)
        return Experience(rollout, rewarded, trained, stopwatch.metrics)

    def _refuse_another_policy(self, rollout: Rollout) -> None:
        """The importance weight corrects for rounding, but not for other weights or another temperature."""
        stats = [episode.stats for episode in rollout.episodes]
        error = mean(abs(a - b) for s in stats for a, b in zip(s.log_probs, s.sampled_log_probs, strict=True)) or 0
        if rollout.versions - {self._version} or error > LARGEST_MISMATCH:
            raise TrainingError(
                f"The engine does not sample from the learner's policy, whose version is {self._version}. It reports "
                f"the versions {sorted(rollout.versions)}, and its log-probs differ by {error:.2g} nats a token. "
                "Check that it serves the run's model, and test it with rlhf.check_engine."
            )

    def sync_weights(self, version: int) -> None:
        if version == self._version:
            return
        weights = PolicyWeights(self.spec.policy.model)
        if self.spec.engine.shares_weights:
            self.spec.engine.update_weights(weights, version)
        else:
            self._send_weights(weights, version)
        self._version = version

    def _send_weights(self, weights: PolicyWeights, version: int) -> None:
        """If the engine fails on one process, all raise at the same point, so that the run can be saved."""
        error = None
        try:
            with isolated():
                self.spec.engine.update_weights(weights, version)
        except Exception as raised:
            error = raised
        # Gathering a sharded weight is collective, so every process goes through all, whatever its engine read.
        deque(weights, maxlen=0)
        self.spec.policy.runtime.stop_if_asked(error)

    def close(self) -> None:
        self.spec.engine.is_closed = True
        self._close_engine()


def fresh_episodes(env: TextEnv, iteration: int, config: Config) -> list[Episode]:
    """The whole batch of an iteration. A group's episodes stand together."""
    groups = config.batch_size // cast(int, config.group_size)
    return _groups(env, prompt_order(len(env), (iteration - 1) * groups, groups, config.seed), iteration, 0, config)


def _groups(env: TextEnv, rows: Sequence[int], iteration: int, first_number: int, config: Config) -> list[Episode]:
    """A group of fresh episodes for each of these rows."""
    size = cast(int, config.group_size)
    return [
        env.reset(rows[index // size], id=EpisodeId(Stream.TRAINING, iteration, number), group=number // size)
        for index, number in enumerate(range(first_number, first_number + size * len(rows)))
    ]
