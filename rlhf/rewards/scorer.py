"""`Scorer` loads all of a run's rewards, calls them, and sums their weighted scores."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from rlhf.config.rewards import RewardEntry, RewardSettings, default_name, unique_name
from rlhf.episode import ENVIRONMENT, Episode, Failure, Prompt, Scores, Span
from rlhf.errors import UsageError
from rlhf.metrics.summary import prefixed
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.conventions import BUILT_IN_KEYWORDS, Case, Signature, TrainerState
from rlhf.rewards.early_calls import EarlyCalls
from rlhf.rewards.event_loops import EventLoops
from rlhf.rewards.remote import Remote, RemoteSignature
from rlhf.rewards.reward import Outcome, Reward
from rlhf.rewards.specs import build_reward, load_function, names_a_function
from rlhf.rewards.timeouts import ProcessPool, call_in_process, is_async
from rlhf.runtime import memory
from rlhf.runtime.processes import Runtime
from rlhf.utils.daemon_executor import in_background
from rlhf.utils.isolation import isolated, preserve_modes
from rlhf.utils.specs import is_url, name_of

log = logging.getLogger(__name__)

ASYNC_CONCURRENCY = 16
REMOTE_LOOPS = EventLoops()  # apart from users' code, whose blocking call would make a request seem slow
NONE_APPLIES = Failure("every reward returned None", blameless=True)
# This failure is not blameless: if such an episode were left out, stalling would be a free way out of a bad score.
STALLED = Failure("the episode was truncated, and every reward was None (give 0 for a step that earns nothing)")

EarlyCallsByReward = dict[Reward, EarlyCalls]


class WeightedScore(NamedTuple):
    score: float | Failure  # the weighted sum
    parts: dict[str, float]  # each reward's own score by its name, and its other metrics by NAME/KEY
    spans: list[Span]  # weighted


def _weighted(outcomes: dict[Reward, Outcome]) -> WeightedScore:
    parts = {}
    extras: dict[str, float] = {}
    terms = []
    failures = []
    spans = []
    for reward, (score, reward_extras, reward_spans) in outcomes.items():
        if isinstance(score, Failure):
            failures.append(score)
        elif score is not None:
            parts[reward.name] = score
            terms.append(reward.entry.weight * score)
        extras |= prefixed(reward.name, reward_extras)
        spans += [span._replace(score=reward.entry.weight * span.score) for span in reward_spans]
    total: float | Failure = sum(terms) if terms else NONE_APPLIES
    # Any failure outweighs the scores, and one that the completion may have caused comes first.
    return WeightedScore(min(failures, key=lambda failure: failure.blameless, default=total), parts | extras, spans)


class Scorer:
    """`decode` turns the policy's token ids into text with its special tokens.

    Scorers that are given one dict as `classifiers` load each reward model only once.
    """

    def __init__(
        self,
        settings: RewardSettings,
        policy_chats: bool,
        micro_batch_tokens: int | None,
        trust_remote_code: bool,
        runtime: Runtime,
        decode: Callable[[list[int]], str] = str,
        system_prompt: str | None = None,
        classifiers: dict[str, Classifier] | None = None,
    ) -> None:
        loaded = {} if classifiers is None else classifiers
        self._settings = settings
        self.pays_nothing = not getattr(settings, "has_reward", True)  # as in a run that has only a teacher
        self.rewards: list[Reward] = []
        self.fingerprints: list[str] = []  # of each reward's weights or URL, and empty for a function
        self.functions: dict[int, Any] = {}  # by their indices among the rewards
        self.classifiers: list[Classifier] = []
        self._decode = decode
        for entry in settings.reward:
            spec = entry.spec
            if hasattr(spec, "save_pretrained"):
                raise UsageError(
                    f"The reward is a loaded {type(spec).__name__}. Give its name or folder, or a function."
                )
            if is_url(spec):
                self._add_remote(entry, policy_chats)
            elif isinstance(spec, str) and not names_a_function(spec):
                key = repr((spec, entry.kwargs, policy_chats, system_prompt))
                loaded[key] = loaded.get(key) or Classifier(
                    spec,
                    entry.kwargs,
                    policy_chats,
                    micro_batch_tokens,
                    trust_remote_code,
                    settings.reward_device,
                    runtime,
                    system_prompt,
                )
                self._add_model(entry, loaded[key])
            else:
                self._add_function(entry)

    def _unique_name(self, entry: RewardEntry, default: str) -> str:
        return unique_name(entry.name or default, self.names)

    def _add_remote(self, entry: RewardEntry, policy_chats: bool) -> None:
        remote = Remote(entry)
        signature = RemoteSignature(self._unique_name(entry, remote.name), entry, policy_chats)
        run = partial(call_in_process, remote, None, lambda error: isinstance(error, UsageError), loops=REMOTE_LOOPS)
        self.rewards.append(Reward(signature, run, entry.concurrency or ASYNC_CONCURRENCY, in_background=True))
        self.fingerprints.append(remote.url)

    def _add_model(self, entry: RewardEntry, classifier: Classifier) -> None:
        plain = RewardEntry(spec=entry.spec, weight=entry.weight, messages=False)
        signature = Signature(self._unique_name(entry, default_name(entry.spec)), classifier, plain)
        signature.reads_one_answer = True
        # Neither a refused prompt nor a lack of memory is the fault of a completion.
        run = partial(
            call_in_process,
            classifier,
            None,
            lambda error: isinstance(error, UsageError) or memory.is_out_of_memory(error),
        )
        self.rewards.append(Reward(signature, run, 1, in_background=False))
        if classifier not in self.classifiers:
            self.classifiers.append(classifier)
        self.fingerprints.append(classifier.fingerprint)

    @isolated()
    def _add_function(self, entry: RewardEntry) -> None:
        loaded = load_function(entry.spec) if isinstance(entry.spec, str) else entry.spec
        name = self._unique_name(entry, name_of(loaded))
        function = build_reward(loaded, entry.kwargs)
        self.functions[len(self.fingerprints)] = loaded
        self.fingerprints.append("")
        concurrency = entry.concurrency or (ASYNC_CONCURRENCY if is_async(function) else 1)
        run: Callable[..., Any] = partial(call_in_process, function, entry.timeout, lambda _: False)
        if entry.timeout and not is_async(function):
            run = ProcessPool(name, partial(build_reward, entry.spec, entry.kwargs), concurrency, entry.timeout)
        signature = Signature(name, function, entry if function is loaded else entry.model_copy(update={"kwargs": {}}))
        self.rewards.append(
            Reward(signature, run, concurrency, bool(entry.timeout) or is_async(function) or concurrency > 1)
        )

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    @property
    def is_sharded(self) -> bool:
        return any(classifier.weights.is_sharded for classifier in self.classifiers)

    def adapt_to(self, data_sets: Sequence[Sequence[Prompt]]) -> None:
        """Check that the rewards can be called on this data, and settle, once for the run, which get messages."""
        for prompts in data_sets:
            self.check_columns(prompts[0].columns)  # each row of a data set has every column
            for classifier in self.classifiers:
                classifier.check(prompts)
        self.expect_conversations(any(not isinstance(p.content, str) for prompts in data_sets for p in prompts))

    def drop_unsuited(self, data_sets: Sequence[Sequence[Prompt]]) -> None:
        """Leave out each reward that needs a column which this data lacks."""
        for reward in list(self.rewards):
            try:
                for prompts in data_sets:
                    reward.signature.adapt_to(prompts[0].columns)
            except UsageError:
                log.warning(f"The run's judge '{reward.name}' is left out for prompts that lack its columns.")
                self.rewards.remove(reward)

    def expect_conversations(self, conversations: bool) -> None:
        for reward in self.rewards:
            if reward.entry.messages is None:
                reward.as_messages = conversations and not reward.signature.convention.is_single

    def check_columns(self, columns: Collection[str]) -> None:
        if taken := [name for name in BUILT_IN_KEYWORDS if name in columns]:
            raise UsageError(f"The data has a column '{taken[0]}', a keyword that rewards get from us. Rename it.")
        for reward in self.rewards:
            reward.signature.adapt_to(columns)

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Collective on entry: loads any offloaded reward models. Inside, `score` may be called any number of times."""
        with ExitStack() as stack:
            for classifier in self.classifiers:
                stack.enter_context(classifier.weights.offload.loaded())
            yield

    def _case(self, episode: Episode) -> Case:
        prompt = query = ""
        if any(reward.signature.needs_rendering for reward in self.rewards):
            prompt = self._decode(episode.tokens[: min(episode.action_positions, default=None)])
            query = self._decode(episode.tokens)
        return Case(
            episode.prompt, episode.completion, episode.actions, episode.columns, prompt, query, episode.messages
        )

    @contextmanager
    def early_calls(self, count: int, state: TrainerState) -> Iterator[EarlyCallsByReward]:
        """For so many episodes. Tell `start` of each as it ends, and then give all of them to `score`."""
        with ExitStack() as stack:
            yield {
                r: stack.enter_context(closing(EarlyCalls(r, count, state))) for r in self.rewards if r.in_background
            }

    def start(self, early: EarlyCallsByReward, index: int, episode: Episode | None) -> None:
        """None stands for an episode that will not be given to `score`."""
        case = self._case(episode) if early and episode and not episode.dialogue.failure else None
        for calls in early.values():
            calls.add(index, case)

    @preserve_modes()
    def _outcomes(
        self, cases: Sequence[Case], state: TrainerState, early: EarlyCallsByReward | None = None
    ) -> list[dict[Reward, Outcome]]:
        """For each case, each reward's outcome. Rewards that mostly wait run in the background, beside the rest."""
        if not cases:
            return []
        wanted = threading.Event()
        wanted.set()
        try:
            futures = {
                reward: in_background(partial(reward, cases, state, wanted, early[reward].started() if early else ()))
                for reward in self.rewards
                if reward.in_background
            }
            done = {reward: reward(cases, state, wanted) for reward in self.rewards if reward not in futures}
            done |= {reward: future.result() for reward, future in futures.items()}
            return [{reward: done[reward][row] for reward in self.rewards} for row in range(len(cases))]
        finally:
            wanted.clear()

    def weighted_scores(self, cases: Sequence[Case], state: TrainerState) -> list[WeightedScore]:
        return [_weighted(outcomes) for outcomes in self._outcomes(cases, state)]

    def judge(self, episodes: Sequence[Episode], state: TrainerState) -> list[dict[str, float | Failure]]:
        """For each episode, each reward's score by itself. Its environment must not have failed."""
        return [
            {reward.name: outcome.score for reward, outcome in outcomes.items() if outcome.score is not None}
            for outcomes in self._outcomes(list(map(self._case, episodes)), state)
        ]

    def score(
        self,
        episodes: Sequence[Episode],
        state: TrainerState = TrainerState(),  # noqa: B008
        early: EarlyCallsByReward | None = None,
    ) -> list[Scores]:
        """For each episode, a score or a failure. What its environment has paid is part of the score."""
        cases = [self._case(episode) for episode in episodes if not episode.dialogue.failure]
        weighted = map(_weighted, self._outcomes(cases, state, early))
        results = []
        for episode in episodes:
            failure = episode.dialogue.failure
            scores = Scores(failure=failure) if failure else self._with_environment(episode, next(weighted))
            if scores.failure and self._settings.on_invalid_reward == "raise":
                raise UsageError(
                    f"{episode.origin}: no valid reward for the completion {episode.completion!r:.200}: "
                    f"{scores.failure.cause}. Fix that, or set on_invalid_reward to 'auto'."
                )
            results.append(scores)
        return results

    def _with_environment(self, episode: Episode, weighted: WeightedScore) -> Scores:
        score = weighted.score
        parts = episode.dialogue.parts | weighted.parts
        environment_reward = episode.dialogue.parts.get(ENVIRONMENT)
        if score == NONE_APPLIES and (environment_reward is not None or self.pays_nothing):
            score = 0
        elif score == NONE_APPLIES and episode.dialogue.is_unfinished:
            score = STALLED
        if isinstance(score, Failure):
            return Scores(failure=score, parts=parts)
        score += environment_reward or 0.0
        penalty = self._settings.missing_eos_penalty
        if episode.ending != "length" or penalty == "auto":  # `auto` takes the whole batch, and so comes later
            penalty = 0
        return Scores(score, parts=parts, reward=score - penalty, spans=weighted.spans)
