"""Rollouts that are sampled and scored while the learner trains, at most `max_staleness` iterations ahead of it.

An iteration's episodes begin only once the engine has weights that are new enough for them, and the learner waits for
all of them. So the bound holds without dropping any, which would favour the quick ones.
"""

from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, cast

from rlhf.config.tree import Config
from rlhf.episode import Episode, Scores
from rlhf.hooks.events import CallbackSetup, EventDispatcher
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.rewards.scorer import EarlyCallsByReward, Scorer
from rlhf.rollout.agreement import AgreementCheck
from rlhf.rollout.rollouts import Rollouts, fresh_episodes
from rlhf.rollout.runner import Rollout, RolloutRunner
from rlhf.rollout.sampling import Sampled, episode_coroutines
from rlhf.rollout.sampling_thread import FairLock, SamplingThread, Work
from rlhf.rollout.scoring_thread import ScoringThread
from rlhf.rollout.spec import RolloutSpec
from rlhf.utils.isolation import sharing_the_process

IDS_PER_ROLLOUT = 2**32
SECONDS_TO_STOP = 3.0  # for a call of the user's that is under way


@dataclass(frozen=True)
class _Started:
    """A rollout under way, with this process's episodes."""

    runner: RolloutRunner
    episodes: list[Episode]
    sampled: Future[list[Sampled]]
    scores: Future[list[Scores] | None]
    early: EarlyCallsByReward
    resources: ExitStack


class AheadRollouts(Rollouts):
    def __init__(self, spec: RolloutSpec, callbacks: CallbackSetup, config: Config) -> None:
        super().__init__(spec, callbacks, config)
        if not spec.engine.updates_while_stepping:
            self._engine_lock = FairLock()
        self._scorer = cast(Scorer, spec.scorer)
        self._scoring = ScoringThread(self._scorer)
        self._sampling: SamplingThread | None = None
        self._stopping: SamplingThread | None = None
        self._while_sampling = ExitStack()
        self._first_ids = count(0, IDS_PER_ROLLOUT)
        self._by_iteration: dict[int, _Started] = {}
        self._unfinished: list[_Started] = []  # those, and a round of resampling
        self._draws: Future[list[Any]] | None = None  # of the agreement check, for the newest version

    def sync_weights(self, version: int) -> None:
        if version == self._version:
            return
        if self._draws:  # the version that is being replaced has sampled
            self._check_agreement()
        self._draws = None
        super().sync_weights(version)

    def hand_over_engine(self) -> None:
        """What has been started is finished and kept. So no reward or environment serves two callers at once either."""
        self._check_agreement()
        self._runtime.attempt_locally(lambda: [started.scores.result() for started in self._unfinished])
        self._stop_sampling()
        self._wait_until_stopped(None)

    def drop(self) -> None:
        self._stop_sampling()
        for started in self._unfinished:
            started.scores.cancel()
            started.resources.close()
        self._unfinished = []
        self._by_iteration = {}
        self._draws = None

    def close(self) -> None:
        if not self.spec.engine.is_closed:
            self.drop()
            self._wait_until_stopped(SECONDS_TO_STOP)
            self._scoring.close(SECONDS_TO_STOP)
        super().close()

    def _first_round(self, iteration: int, stopwatch: Stopwatch) -> Rollout:
        config = self._config
        if not self._is_checked:
            self._start_draws(cast(AgreementCheck, self._agreement))
        for later in range(iteration, min(iteration + config.max_staleness, config.iterations) + 1):
            if later not in self._by_iteration:
                self._by_iteration[later] = self._start(fresh_episodes(self.spec.env, later, config), later)
        return self._finish(self._by_iteration.pop(iteration), stopwatch)

    def _roll_out(self, episodes: list[Episode], iteration: int, stopwatch: Stopwatch) -> Rollout:
        return self._finish(self._start(episodes, iteration), stopwatch)

    def _draw(self, agreement: AgreementCheck) -> list[Any]:
        return self._start_draws(agreement).result()

    def _start_draws(self, agreement: AgreementCheck) -> Future[list[Any]]:
        self._draws = self._draws or self._thread().start(Work(nullcontext(agreement.coroutines())))
        return self._draws

    def _start(self, episodes: list[Episode], iteration: int) -> _Started:
        spec = self.spec
        scorer = self._scorer
        # The learner's model is in the middle of other work when these episodes' first events are fired.
        events = EventDispatcher(self._callbacks._replace(model=None), iteration)
        runner = RolloutRunner(spec, events)
        local = list(runner.local_share(episodes))
        state = runner.trainer_state()
        resources = ExitStack()
        early = resources.enter_context(scorer.early_calls(len(local), state))
        coroutines = episode_coroutines(spec, local, events, None, next(self._first_ids))
        work = Work(coroutines, lambda index: scorer.start(early, index, local[index]), runner.stopwatch)
        score = runner.stopwatch.time("reward")(partial(scorer.score, local, state, early))
        started = _Started(runner, local, work.results, self._scoring.after(work.results, score), early, resources)
        self._unfinished.append(started)
        self._thread().start(work)
        return started

    def _finish(self, started: _Started, stopwatch: Stopwatch) -> Rollout:
        runner = started.runner
        with stopwatch.time("wait"):
            scores = self._runtime.attempt_locally(started.scores.result)
        runner.events.run.model = self._callbacks.model
        runner.score(self._scorer, started.episodes, started.early, scores)
        self._unfinished = [other for other in self._unfinished if other is not started]
        started.resources.close()
        rollout = runner.finish(started.episodes, started.sampled.result())
        for key, seconds in runner.stopwatch.metrics.items():
            stopwatch.metrics[key] += seconds
        return rollout

    def _thread(self) -> SamplingThread:
        if self._sampling is None:
            self._wait_until_stopped(SECONDS_TO_STOP)
            self._while_sampling.enter_context(sharing_the_process())
            self._sampling = SamplingThread(self.spec.engine, self._engine_lock, self.spec.env.concurrency)
        return self._sampling

    def _stop_sampling(self) -> None:
        if self._sampling:
            self._sampling.stop()
            self._stopping = self._sampling
            self._sampling = None
            self._while_sampling.close()

    def _wait_until_stopped(self, timeout: float | None) -> None:
        if self._stopping:
            self._stopping.join(timeout)
            self._stopping = None
