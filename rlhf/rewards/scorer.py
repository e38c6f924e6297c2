"""All of a run's rewards together."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.config.rewards import RewardEntry, RewardSettings
from rlhf.episode import ENVIRONMENT, Episode, Failure, Prompt, Scores, Span
from rlhf.errors import UsageError
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.conventions import BUILT_IN_KEYWORDS, Case, Signature, TrainerState
from rlhf.rewards.event_loops import EventLoops
from rlhf.rewards.remote import Remote, RemoteSignature
from rlhf.rewards.reward import Outcome, Reward
from rlhf.rewards.specs import build_reward, is_url, load_function, names_a_function
from rlhf.rewards.timeouts import ProcessPool, call_in_process, is_async
from rlhf.runtime import memory
from rlhf.runtime.processes import Runtime
from rlhf.utils.daemon_executor import in_background
from rlhf.utils.isolation import isolated, preserve_modes
from rlhf.utils.specs import name_of

ASYNC_AT_ONCE = 16
REMOTE_LOOPS = EventLoops()  # apart from users' code, whose blocking call would make a request seem slow
NONE_APPLIES = Failure("every reward returned None", blameless=True)
# Were it left out, stalling would be a free way out of a bad score.
STALLED = Failure("the episode was truncated, and every reward was None (give 0 for a step that earns nothing)")


class WeightedScore(NamedTuple):
    score: float | Failure  # the weighted sum
    parts: dict[str, float]  # each reward's own score by its name, and its other figures by NAME/KEY
    spans: list[Span]  # weighted


class Scorer:
    """`decode` turns the policy's token ids into text with its special tokens."""

    def __init__(
        self,
        settings: RewardSettings,
        policy_chats: bool,
        micro_batch_tokens: int,
        trust_remote_code: bool,
        runtime: Runtime,
        decode: Callable[[list[int]], str] = str,
        system_prompt: str | None = None,
    ) -> None:
        self.raises, self._missing_eos_penalty = settings.on_invalid_reward == "raise", settings.missing_eos_penalty
        self.rewards: list[Reward] = []
        self.fingerprints: list[str] = []  # of each reward's weights or URL, and empty for a function
        self.functions: dict[int, Any] = {}  # by their places among the rewards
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
                options = (policy_chats, micro_batch_tokens, trust_remote_code, settings.reward_device, runtime)
                self._add_model(entry, Classifier(spec, entry.kwargs, *options, system_prompt))
            else:
                with isolated():
                    self._add_function(entry)

    def _free_name(self, entry: RewardEntry, default: str) -> str:
        name = entry.name or default
        return f"{name}_{len(self.rewards) + 1}" if name in (*self.names, ENVIRONMENT) else name

    def _add_remote(self, entry: RewardEntry, policy_chats: bool) -> None:
        remote = Remote(entry)
        signature = RemoteSignature(self._free_name(entry, remote.name), entry, policy_chats)
        run = partial(call_in_process, remote, None, lambda error: isinstance(error, UsageError), loops=REMOTE_LOOPS)
        self.rewards.append(Reward(signature, run, entry.concurrency or ASYNC_AT_ONCE, in_background=True))
        self.fingerprints.append(remote.url)

    def _add_model(self, entry: RewardEntry, classifier: Classifier) -> None:
        model, _, label = str(entry.spec).partition("#")
        plain = RewardEntry(spec=entry.spec, weight=entry.weight, messages=False)
        signature = Signature(self._free_name(entry, label or Path(model).name), classifier, plain)
        signature.reads_one_answer = True
        # Neither a refused prompt nor a lack of memory is the fault of a completion.
        run = partial(
            call_in_process,
            classifier,
            None,
            lambda error: isinstance(error, UsageError) or memory.is_out_of_memory(error),
        )
        self.rewards.append(Reward(signature, run, 1, in_background=False))
        self.classifiers.append(classifier)
        self.fingerprints.append(classifier.fingerprint)

    def _add_function(self, entry: RewardEntry) -> None:
        given = load_function(entry.spec) if isinstance(entry.spec, str) else entry.spec
        name, function = self._free_name(entry, name_of(given)), build_reward(given, entry.kwargs)
        self.functions[len(self.fingerprints)] = given
        self.fingerprints.append("")
        at_once = entry.concurrency or (ASYNC_AT_ONCE if is_async(function) else 1)
        run: Callable[..., Any] = partial(call_in_process, function, entry.timeout, lambda _: False)
        if entry.timeout and not is_async(function):
            run = ProcessPool(name, partial(build_reward, entry.spec, entry.kwargs), at_once, entry.timeout)
        signature = Signature(name, function, entry if function is given else entry.model_copy(update={"kwargs": {}}))
        self.rewards.append(Reward(signature, run, at_once, bool(entry.timeout) or is_async(function) or at_once > 1))

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    def adapt_to(self, data_sets: Sequence[Sequence[Prompt]]) -> None:
        """Check that the rewards can be called on this data, and settle, once for the run, which get messages."""
        for prompts in data_sets:
            self.check_columns(prompts[0].columns)  # each row of a data set has every column
            for classifier in self.classifiers:
                classifier.check(prompts)
        self.expect_conversations(any(not isinstance(p.content, str) for prompts in data_sets for p in prompts))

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
        """Collective on entry. Inside, `score` may be called any number of times."""
        with ExitStack() as stack:
            for classifier in self.classifiers:
                stack.enter_context(classifier.weights.offload.loaded())
            yield

    def _cases(self, episodes: Sequence[Episode]) -> list[Case]:
        renders = any(reward.signature.needs_rendering for reward in self.rewards)
        cases = []
        for episode in episodes:
            read = episode.tokens[: next(iter(episode.action_positions), None)]
            prompt, query = (self._decode(read), self._decode(episode.tokens)) if renders else ("", "")
            said = (episode.prompt, episode.completion, episode.actions)
            cases.append(Case(*said, episode.columns, prompt, query, episode.messages))
        return cases

    @preserve_modes()
    def _outcomes(self, cases: Sequence[Case], state: TrainerState) -> list[tuple[Outcome, ...]]:
        """For each case, one from each reward. Those that wait for something else run beside the rest."""
        wanted = threading.Event()
        wanted.set()
        try:
            calls = [(reward, partial(reward, cases, state, wanted)) for reward in self.rewards if cases]
            begun = {reward: in_background(call) for reward, call in calls if reward.in_background}
            done = {reward: call() for reward, call in calls if reward not in begun}
            done |= {reward: future.result() for reward, future in begun.items()}
            return [tuple(done[reward][row] for reward, _ in calls) for row in range(len(cases))]
        finally:
            wanted.clear()

    def weighted_scores(self, cases: Sequence[Case], state: TrainerState) -> list[WeightedScore]:
        weighted_scores = []
        for outcomes in self._outcomes(cases, state):
            pairs = list(zip(self.rewards, outcomes, strict=True))
            scored = [(reward, outcome.score) for reward, outcome in pairs if isinstance(outcome.score, float)]
            parts = {reward.name: score for reward, score in scored}
            parts |= {f"{reward.name}/{key}": value for reward, own in pairs for key, value in own.extras.items()}
            total: float | Failure = sum(reward.entry.weight * score for reward, score in scored)
            if failures := [outcome.score for outcome in outcomes if isinstance(outcome.score, Failure)]:
                total = min(failures, key=lambda failure: failure.blameless)
            elif not scored:
                total = NONE_APPLIES
            spans = [span._replace(score=r.entry.weight * span.score) for r, own in pairs for span in own.spans]
            weighted_scores.append(WeightedScore(total, parts, spans))
        return weighted_scores

    def judge(self, episodes: Sequence[Episode], state: TrainerState) -> list[dict[str, float | Failure]]:
        """For each episode, each reward's score by itself. Its environment must not have failed."""
        return [
            {name: outcome.score for name, outcome in zip(self.names, row, strict=True) if outcome.score is not None}
            for row in self._outcomes(self._cases(episodes), state)
        ]

    def score(self, episodes: Sequence[Episode], state: TrainerState = TrainerState()) -> list[Scores]:  # noqa: B008
        """For each episode, a score or a failure. What its environment has paid is part of the score."""
        sound = [episode for episode in episodes if not episode.dialogue.failure]
        weighted = iter(self.weighted_scores(self._cases(sound), state))
        results = []
        for episode in episodes:
            failure = episode.dialogue.failure
            scores = Scores(failure=failure) if failure else self._with_environment(episode, next(weighted))
            if scores.failure and self.raises:
                raise UsageError(
                    f"{episode.origin}: no valid reward for the completion {episode.completion!r:.200}: "
                    f"{scores.failure.cause}. Fix that, or set on_invalid_reward to 'auto'."
                )
            results.append(scores)
        return results

    def _with_environment(self, episode: Episode, weighted: WeightedScore) -> Scores:
        score = weighted.score
        parts = episode.dialogue.parts | weighted.parts
        paid = episode.dialogue.parts.get(ENVIRONMENT)
        if score == NONE_APPLIES and paid is not None:
            score = 0
        elif score == NONE_APPLIES and episode.dialogue.is_unfinished:
            score = STALLED
        if isinstance(score, Failure):
            return Scores(failure=score, parts=parts)
        score += paid or 0.0
        penalty = self._missing_eos_penalty if episode.ending == "length" else 0
        return Scores(score, parts=parts, reward=score - penalty, spans=weighted.spans)
