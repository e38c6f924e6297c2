"""The rollouts seam: an iteration's number in, its scored episodes out. The trainer does not see how they are made."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, NamedTuple, cast

from rlhf.config.tree import Config
from rlhf.env.text import TextEnv
from rlhf.episode import Episode, EpisodeId
from rlhf.hooks.events import CallbackSetup, EventDispatcher
from rlhf.inference.engine import PolicyWeights
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import Metrics, mean
from rlhf.rewards.shaping import RewardedEpisode, assign_rewards, by_group, is_flat
from rlhf.rollout.agreement import AgreementCheck
from rlhf.rollout.coroutines import CoroutineRunner
from rlhf.rollout.runner import Rollout, RolloutRunner
from rlhf.rollout.spec import RolloutSpec
from rlhf.utils.isolation import isolated
from rlhf.utils.seeding import Stream, generator


class Experience(NamedTuple):
    rollout: Rollout  # all that was sampled
    rewarded: list[RewardedEpisode]  # those of its episodes that are fit to train on
    trained: list[RewardedEpisode]  # those that are trained on. Resampling may have replaced some groups
    metrics: Metrics  # the stages' seconds, and how far the engine's policy is from the learner's


class Rollouts(ABC):
    """Every public method but `drop` and `close` is collective."""

    _engine_lock: AbstractContextManager[object] = nullcontext()

    def __init__(self, spec: RolloutSpec, callbacks: CallbackSetup, config: Config) -> None:
        self.spec = spec
        self.log_prob_error: float | None = None  # of the newest version that has been checked
        self._callbacks = callbacks
        self._config = config
        self._runtime = spec.policy.runtime
        self._version: int | None = None
        self._agreement = None if spec.engine.shares_weights else AgreementCheck(spec.policy, spec.engine)
        self._is_checked = True  # whether the engine's newest weights have been compared with the learner's
        self._close_engine = weakref.finalize(self, spec.engine.close)

    def next(self, iteration: int) -> Experience:
        """The first iteration is 1. Resampling is the dynamic sampling of Yu et al. 2025.

        Its prompts are drawn apart from the usual order, so that the position in the data follows from the iteration.
        """
        config = self._config
        env = self.spec.env
        wanted = config.batch_size // cast(int, config.group_size)
        stopwatch = Stopwatch()
        rollout = self._first_round(iteration, stopwatch)
        rewarded = assign_rewards(rollout.episodes, config)
        for round in range(config.resample_rounds):
            missing = wanted - sum(not is_flat(group) for group in by_group(rewarded))
            if missing <= 0:
                break
            draws = generator(config.seed, Stream.RESAMPLING, iteration, round)
            rows = draws.choice(len(env), missing, replace=missing > len(env), p=env.prompts.chances()).tolist()
            rollout += self._roll_out(
                _groups(env, rows, iteration, len(rollout.episodes), config), iteration, stopwatch
            )
            rewarded = assign_rewards(rollout.episodes, config)
        groups = sorted(by_group(rewarded), key=is_flat)[:wanted]
        trained = sorted(chain(*groups), key=lambda item: item.episode.id)
        return Experience(rollout, rewarded, trained, self._checked(rollout) | stopwatch.metrics)

    def sync_weights(self, version: int) -> None:
        """Give the engine the policy's weights, which have now had this many iterations of training."""
        if version == self._version:
            return
        engine = self.spec.engine
        weights = PolicyWeights(self.spec.policy.model, engine.takes_frozen_weights)
        if self._agreement is None:
            engine.update_weights(weights, version)
        else:
            self._send_weights(weights, version)
            self._is_checked = not self._agreement.expect(version)
        self._version = version

    def hand_over_engine(self) -> None:
        """Returns once the engine is idle, and known to have the learner's weights, as an evaluation needs it."""
        self._check_agreement()

    def drop(self) -> None:  # noqa: B027
        """Give up whatever has been sampled ahead. Its prompts are played again when their iteration comes."""

    def close(self) -> None:
        """Close the engine. It may be called again."""
        self.spec.engine.is_closed = True
        self._close_engine()

    @abstractmethod
    def _first_round(self, iteration: int, stopwatch: Stopwatch) -> Rollout:
        """The rollout of the iteration's `fresh_episodes`."""

    @abstractmethod
    def _roll_out(self, episodes: list[Episode], iteration: int, stopwatch: Stopwatch) -> Rollout: ...

    @abstractmethod
    def _draw(self, agreement: AgreementCheck) -> list[Any]:
        """The results of its coroutines."""

    def _send_weights(self, weights: PolicyWeights, version: int) -> None:
        """If the engine fails on one process, all raise at the same point, so that the run can be saved."""
        error = None
        try:
            with self._engine_lock, isolated():
                self.spec.engine.update_weights(weights, version)
        except Exception as raised:
            error = raised
        # Gathering a sharded weight is collective, so every process goes through all, whatever its engine read.
        deque(weights, maxlen=0)
        self._runtime.stop_if_asked(error)

    def _check_agreement(self) -> None:
        if (agreement := self._agreement) and not self._is_checked:
            self.log_prob_error = max(self._runtime.attempt(isolated()(lambda: agreement.judge(self._draw(agreement)))))
            self._is_checked = True

    def _checked(self, rollout: Rollout) -> Metrics:
        """Refuses a rollout of another policy. The importance weight corrects only for rounding and staleness."""
        version = self._version or 0
        versions = rollout.versions
        staleness = [version - min(own) for own in versions.values()]
        metrics: Metrics = {"rollout/staleness": mean(staleness), "rollout/staleness_max": max(staleness, default=None)}
        if (agreement := self._agreement) is None:
            return metrics
        if any(version in own for own in versions.values()):  # each older version was checked before it was replaced
            self._check_agreement()

        def check() -> None:
            agreement.check_versions(chain(*versions.values()), self._config.max_staleness)
            agreement.check_episodes(episode for episode in rollout.episodes if versions.get(episode.id) == {version})

        self._runtime.attempt(check)
        return metrics | {"sampler/log_prob_error": self.log_prob_error}


class SynchronousRollouts(Rollouts):
    """In step with the learner: an iteration is sampled once the one before it has been trained on."""

    def _first_round(self, iteration: int, stopwatch: Stopwatch) -> Rollout:
        with stopwatch.time("wait") if self._agreement else nullcontext():
            self._check_agreement()
        return self._roll_out(fresh_episodes(self.spec.env, iteration, self._config), iteration, stopwatch)

    def _roll_out(self, episodes: list[Episode], iteration: int, stopwatch: Stopwatch) -> Rollout:
        return RolloutRunner(self.spec, EventDispatcher(self._callbacks, iteration), stopwatch).run(episodes)

    def _draw(self, agreement: AgreementCheck) -> list[Any]:
        with self.spec.engine.awake():
            return CoroutineRunner(self.spec.engine).run(agreement.coroutines())


def fresh_episodes(env: TextEnv, iteration: int, config: Config) -> list[Episode]:
    """The whole batch of an iteration. A group's episodes stand together."""
    groups = config.batch_size // cast(int, config.group_size)
    return _groups(env, env.prompts.order((iteration - 1) * groups, groups, config.seed), iteration, 0, config)


def _groups(env: TextEnv, rows: Sequence[int], iteration: int, first_number: int, config: Config) -> list[Episode]:
    """A group of fresh episodes for each of these rows."""
    size = cast(int, config.group_size)
    return [
        env.reset(rows[index // size], id=EpisodeId(Stream.TRAINING, iteration, number), group=number // size)
        for index, number in enumerate(range(first_number, first_number + size * len(rows)))
    ]
