"""All of a run's rewards together."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rlhf.episode import Episode, Failure, Prompt
from rlhf.errors import UsageError
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.identity import code_digest
from rlhf.rewards.reward import BUILT_IN_KEYWORDS, Outcome, Reward
from rlhf.rewards.settings import RewardEntry, RewardSettings
from rlhf.rewards.specs import load_function, names_a_function
from rlhf.rewards.weights import RewardWeights
from rlhf.runtime.processes import Runtime
from rlhf.specs import name_of


class Scorer:
    def __init__(
        self,
        settings: RewardSettings,
        policy_chats: bool,
        micro_batch_tokens: int,
        trust_remote_code: bool,
        runtime: Runtime,
    ) -> None:
        self.raises = settings.on_invalid_reward == "raise"
        self._missing_eos_penalty = settings.missing_eos_penalty
        self.rewards: list[Reward] = []
        self.fingerprints: list[str] = []  # of each reward's code or weights
        self._weights: list[RewardWeights] = []
        for entry in settings.reward:
            spec = entry.spec
            if isinstance(spec, str) and not names_a_function(spec):
                model, _, label = spec.partition("#")
                function = Classifier(
                    spec,
                    entry.kwargs,
                    policy_chats,
                    micro_batch_tokens,
                    trust_remote_code,
                    settings.reward_device,
                    runtime,
                )
                plain = RewardEntry(spec=spec, weight=entry.weight, timeout=entry.timeout, messages=False)
                self._add(Reward(entry.name or label or Path(model).name, function, plain, is_model=True))
                self._weights.append(function.weights)
                self.fingerprints.append(function.weights.fingerprint)
            elif hasattr(spec, "save_pretrained"):
                raise UsageError(
                    f"The reward is a loaded {type(spec).__name__}. Give its name or folder, or a function."
                )
            else:
                loaded = load_function(spec) if isinstance(spec, str) else spec
                self._add(Reward(entry.name or name_of(loaded), loaded, entry))
                self.fingerprints.append(code_digest(spec, loaded))

    def _add(self, reward: Reward) -> None:
        if reward.name in self.names:
            reward.name += f"_{len(self.rewards) + 1}"
        self.rewards.append(reward)

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    def adapt_to(self, data_sets: Sequence[Sequence[Prompt]]) -> None:
        """Check that the rewards can be called on this data, and settle, once for the run, which get messages."""
        for prompts in data_sets:
            self.check_columns(prompts[0].columns)  # each row of a data set has every column
        conversations = any(not isinstance(prompt.content, str) for prompts in data_sets for prompt in prompts)
        for reward in self.rewards:
            if reward.entry.messages is None:
                reward.as_messages = conversations

    def check_columns(self, columns: Collection[str]) -> None:
        if taken := [name for name in BUILT_IN_KEYWORDS if name in columns]:
            raise UsageError(f"The data has a column '{taken[0]}', a keyword that rewards get from us. Rename it.")
        for reward in self.rewards:
            reward.check_signature(columns)

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Collective on entry. Inside, `score` may be called any number of times."""
        with ExitStack() as stack:
            for weights in self._weights:
                stack.enter_context(weights.stowed.fetched())
            yield

    def _outcomes(self, episodes: Sequence[Episode]) -> Iterator[tuple[Episode, tuple[Outcome, ...]]]:
        table = [reward(episodes) for reward in self.rewards] if episodes else []
        return zip(episodes, zip(*table, strict=True), strict=True)

    def judge(self, episodes: Sequence[Episode]) -> None:
        """Each reward by itself, with no effect on the episode's score."""
        for episode, outcomes in self._outcomes(episodes):
            episode.judged = {name: o for name, o in zip(self.names, outcomes, strict=True) if o is not None}

    def score(self, episodes: Sequence[Episode]) -> None:
        """Give each episode a score or a failure."""
        for episode, outcomes in self._outcomes(episodes):
            pairs = list(zip(self.rewards, outcomes, strict=True))
            episode.parts = {reward.name: outcome for reward, outcome in pairs if isinstance(outcome, float)}
            if failures := [outcome for outcome in outcomes if isinstance(outcome, Failure)]:
                episode.failure = min(failures, key=lambda failure: failure.blameless)
            elif not episode.parts:
                episode.failure = Failure("every reward returned None", blameless=True)
            else:
                episode.score = sum(reward.entry.weight * score for reward, score in pairs if isinstance(score, float))
                episode.reward = episode.score - self._missing_eos_penalty * (episode.ending == "length")
            if episode.failure and self.raises:
                raise UsageError(
                    f"{episode.origin}: no valid reward for the completion {episode.completion!r:.200}: "
                    f"{episode.failure.cause}. Mend the reward, or set on_invalid_reward to 'auto'."
                )
