"""One rollout: sample, score, compare with the reference. Training, evaluation, `generate` and `check` all use it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from rlhf.env.connected import shape_reward
from rlhf.env.span_credit import credit_spans
from rlhf.episode import Episode, EpisodeId, Scores
from rlhf.hooks.events import CallbackOutput, EventDispatcher
from rlhf.hooks.interfaces import Connector, overrides
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.rewards.conventions import TrainerState
from rlhf.rewards.scorer import EarlyCallsByReward, Scorer
from rlhf.rollout.sampling import Sampled, sample_episodes
from rlhf.rollout.spec import RolloutSpec
from rlhf.rollout.token_stats import token_stats
from rlhf.runtime import memory
from rlhf.utils.isolation import isolated, preserve_modes

Item = TypeVar("Item")


@dataclass(frozen=True)
class Rollout:
    episodes: list[Episode]  # of all processes
    hidden_states: dict[EpisodeId, Tensor]  # the policy's [A, H], for the episodes that this process sampled
    callback_outputs: list[CallbackOutput]  # one from each process
    versions: dict[EpisodeId, set[int]]  # of the weights that sampled each episode that has an action
    decode_places: int  # for tokens, in the decode steps of every engine

    def __add__(self, later: "Rollout") -> "Rollout":
        return Rollout(
            self.episodes + later.episodes,
            self.hidden_states | later.hidden_states,
            self.callback_outputs + later.callback_outputs,
            self.versions | later.versions,
            self.decode_places + later.decode_places,
        )


class RolloutRunner:
    """Its methods are collective. Only one stage's weights need to be gathered, or on the device, at a time."""

    def __init__(self, spec: RolloutSpec, events: EventDispatcher, stopwatch: Stopwatch | None = None) -> None:
        self.spec = spec
        self.events = events
        self.runtime = spec.policy.runtime
        self.stopwatch = stopwatch or Stopwatch()

    def run(self, episodes: Sequence[Episode], budget: int | None = None) -> Rollout:
        """Every process gives the same fresh episodes. One that has not ended within `budget` tokens is not scored."""
        local = self.local_share(episodes)
        if self.spec.scorer is None:
            sampled = self._sample(local, budget, lambda _: None)
        else:
            sampled = self._sample_and_score(self.spec.scorer, local, budget)
        return self.finish(local, sampled, self.spec.engine.decode_places)

    def local_share(self, episodes: Sequence[Episode]) -> Sequence[Episode]:
        new_tokens = self.spec.env.max_new_tokens
        return self.runtime.local_share(episodes, lambda e: len(e.tokens) + new_tokens, attrgetter("group"))

    def finish(
        self, local: Sequence[Episode], sampled: Sequence[Sampled], decode_places: Callable[[], int] = int
    ) -> Rollout:
        """The stages that follow the scoring, for this process's episodes."""
        spec = self.spec
        hidden_states = {}
        if spec.scorer is not None:
            hidden_states = self.add_token_stats(local, sampled)
            if spec.scorer.pays_nothing:
                _score_by_teacher(local)
            for connector in spec.env.connectors:
                self._shape_rewards(connector, local)

        @isolated(spec.policy.model)
        def end() -> Rollout:
            for episode in local:
                self.events.fire("on_episode_end", episode)
            versions = {e.id: item.versions for e, item in zip(local, sampled, strict=True) if item.versions}
            return Rollout(list(local), {}, [self.events.output()], versions, decode_places())

        return sum(self.runtime.attempt(end), Rollout([], hidden_states, [], {}, 0))

    def _sample_and_score(self, scorer: Scorer, episodes: Sequence[Episode], budget: int | None) -> list[Sampled]:
        def start_scoring(index: int) -> None:
            scorer.start(early, index, episodes[index] if episodes[index].ending != "budget" else None)

        # A reward that starts early spans two stages, each of which would take the modes that it has left for its own.
        with preserve_modes(self.spec.policy.model), scorer.early_calls(len(episodes), self.trainer_state()) as early:
            sampled = self._sample(episodes, budget, start_scoring)
            self.score(scorer, [episode for episode in episodes if episode.ending != "budget"], early)
        return sampled

    def _sample(self, episodes: Sequence[Episode], budget: int | None, on_end: Callable[[int], None]) -> list[Sampled]:
        """Waking the local engine is collective. Any other wakes in the attempt, so that its failure loses no work."""
        engine = self.spec.engine
        self.spec.policy.model.eval()  # the user holds the model too, and may have changed its mode

        def sample() -> tuple[list[Sampled], float]:
            with nullcontext() if engine.shares_weights else engine.awake():
                return sample_episodes(self.spec, episodes, self.events, budget, on_end)

        with self._stage("sample", engine.awake() if engine.shares_weights else nullcontext()):
            sampled, waited = self._attempt("sample", sample)
        if self.spec.env.makes_calls:
            self.stopwatch.move(waited, "sample", "environment")
        return sampled

    def trainer_state(self) -> TrainerState:
        run = self.events.run
        finished_iterations = run.iteration if run.evaluating else max(run.iteration - 1, 0)
        return TrainerState(finished_iterations, getattr(run.config, "iterations", 0))

    def score(
        self,
        scorer: Scorer,
        episodes: Sequence[Episode],
        early: EarlyCallsByReward | None = None,
        known: Sequence[Scores] | None = None,
    ) -> None:
        """Attach the rewards' scores, and any judges', to this process's episodes. The first may be `known` already."""
        state = self.trainer_state()

        def score() -> None:
            all_scores = scorer.score(episodes, state, early) if known is None else known
            for episode, scores in zip(episodes, all_scores, strict=True):
                episode.scores = scores._replace(credits=credit_spans(self.spec.env, episode, scores.spans))

        with self._stage("reward", scorer.ready() if known is None else nullcontext()):
            self._attempt("reward", score)
        if judges := self.spec.judges:
            judged = [episode for episode in episodes if not episode.dialogue.failure]
            with self._stage("reward", judges.ready()):
                by_episode = self._attempt("reward", partial(judges.judge, judged, state))
            for episode, by_name in zip(judged, by_episode, strict=True):
                episode.scores = episode.scores._replace(judges=by_name)

    def add_token_stats(self, episodes: Sequence[Episode], sampled: Sequence[Sampled]) -> dict[EpisodeId, Tensor]:
        """Attach them to this process's episodes. Returns the policy's hidden states, which a critic reads too."""
        spec = self.spec
        policy = spec.policy
        episodes = [episode for episode, item in zip(episodes, sampled, strict=True) if item.log_probs]
        sampled = [item for item in sampled if item.log_probs]

        def join_hidden_states() -> list[Tensor]:
            for item in sampled:
                item.hidden_states[:] = [torch.cat(item.hidden_states)]
            return [item.hidden_states[0] for item in sampled]

        policy.model.eval()
        with self._stage("reference", policy.for_inference()):
            if spec.engine.shares_weights:
                hidden_states = self._attempt("reference", join_hidden_states)
            else:
                hidden_states = policy.hidden_states(episodes, policy.network)
            head = self._attempt("reference", policy.network.head)
            with spec.reference.loaded(head) if spec.reference else nullcontext():
                all_stats = policy.run_passes(partial(token_stats, spec, head, episodes, sampled, hidden_states))
        for episode, stats in zip(episodes, all_stats, strict=True):
            episode.stats = stats
        return {episode.id: states for episode, states in zip(episodes, hidden_states, strict=True)}

    def _shape_rewards(self, connector: Connector, local: Sequence[Episode]) -> None:
        learns = overrides(connector, "update") and not self.events.run.evaluating
        batch = list(chain(*self.runtime.attempt(lambda: local))) if learns else []

        @isolated(self.spec.policy.model)
        def shape() -> None:
            if learns:
                connector.update(batch)
            for episode in local:
                episode.scores = shape_reward(connector, episode)

        self.runtime.attempt(shape)

    @contextmanager
    def _stage(self, name: str, weights: AbstractContextManager[object]) -> Iterator[None]:
        with self.stopwatch.time(name), memory.advice(name), weights:
            yield

    def _attempt(self, stage: str, work: Callable[[], Item]) -> Item:
        """A signal, or another process's error, may cut the work short."""
        return self.runtime.attempt_locally(memory.advice(stage)(isolated(self.spec.policy.model)(work)))


def _score_by_teacher(episodes: Sequence[Episode]) -> None:
    """Without a reward, the score is minus the KL per token, which gives the run its gain and its best checkpoint."""
    for episode in episodes:
        if episode.score is not None:
            score = -fmean(episode.stats.kls)
            episode.scores = episode.scores._replace(score=score, reward=score)
