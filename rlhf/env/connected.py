"""`ConnectedEnv` is the text environment with the connectors between it and the policy."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlhf.chat.messages import with_answer
from rlhf.data.cells import BadContent
from rlhf.data.prompts import checked_content
from rlhf.env.connectors import StripReasoning
from rlhf.env.replies import reply_of
from rlhf.env.text import TextEnv, new_episode
from rlhf.episode import Episode, EpisodeId, Failure, Observation, Prompt, Scores
from rlhf.errors import UsageError
from rlhf.hooks.interfaces import Connector, overrides
from rlhf.metrics.summary import finite
from rlhf.models.pretrained import refuse_unknown_tokens
from rlhf.rewards.reward import LARGEST_SCORE
from rlhf.utils.isolation import isolated

PLACEHOLDER_TOKENS = [0]  # the tokens of a prompt that cannot be encoded as it stands
MAX_MEASURED_PROMPTS = 2000

Call = Callable[[], Any]  # the user's environment or tools, which may take long
Calls = Generator[Call, Any, None]  # yields each call that it must wait for, and is sent the result


class Responder(NamedTuple):
    """The environment's side of the running episodes."""

    begin: Callable[[Episode], Calls]  # gives an episode its first observation, or ends it
    respond: Callable[[Episode], Calls]  # after each turn, ends the episode or adds the next observation


class ConnectedEnv(TextEnv):
    """`reset` gives an episode whose tokens are good enough to balance the ranks. `running` makes them final."""

    concurrency = 1  # how many calls may run at once
    makes_calls = False  # to an environment or tools

    def __init__(
        self, tokenizer: Any, prompts: Any, connectors: Sequence[Connector], vocabulary_size: int, **settings: Any
    ) -> None:
        self.connectors = connectors
        self.needs_lockstep = any(map(is_order_sensitive, connectors))
        self._vocabulary_size = vocabulary_size
        self._kept_marks = [c.start + c.end for c in connectors if isinstance(c, StripReasoning)]
        added = tokenizer.added_tokens_decoder
        self._suspect_words = [token.content for id, token in added.items() if id >= vocabulary_size]
        self._observers = [connector for connector in connectors if overrides(connector, "observation")]
        with isolated():  # checking the prompts runs the user's connectors
            super().__init__(tokenizer, prompts, **settings)

    def _first_contents(self) -> Iterable[Observation | None]:
        return map(self._rehearsed, self.prompts) if self._observers else super()._first_contents()

    def _rehearsed(self, prompt: Prompt) -> Observation | None:
        """The prompt after the connectors, or None if one of them may not be called outside a real episode."""
        episode = new_episode(prompt, [], EpisodeId())
        content = deepcopy(prompt.content)
        for connector in self._observers:
            if not connector.rehearse:
                return None
            content = _observed(connector, content, episode)
        return content

    def _planned_tokens(self, prompt: Prompt) -> list[int]:
        try:
            return self._fitted(prompt)[0]
        except UsageError:  # a connector may be what makes it fit. If not, `open` says so
            return list(PLACEHOLDER_TOKENS)

    @isolated()
    def prompt_lengths(self) -> list[int]:
        """The prompts' lengths in tokens. Of many prompts, only an even sample and the longest are measured."""
        sizes = np.fromiter((len(str(content)) for content in self.prompts.contents()), np.int64)
        sample = range(0, len(self), len(self) // MAX_MEASURED_PROMPTS + 1)
        longest = np.argsort(sizes)[-MAX_MEASURED_PROMPTS // 100 :].tolist()
        prompts = (self.prompts[row] for row in sorted({*sample, *longest}))
        return [len(self._planned_tokens(replace(p, content=self._rehearsed(p) or p.content))) for p in prompts]

    def _fitted(self, prompt: Prompt) -> tuple[list[int], bool]:
        ids, truncated = super()._fitted(prompt)
        refuse_unknown_tokens(ids, self.tokenizer, self._vocabulary_size, prompt.origin)
        return ids, truncated

    @contextmanager
    def running(self, episodes: Sequence[Episode], seed: int, budget: int | None) -> Iterator[Responder]:
        """`budget` is how many actions an episode may have in all."""
        yield Responder(_without_calls(self.open), _without_calls(self._end_episode))

    def open(self, episode: Episode, is_planned: bool = True) -> None:
        """Put the first observation through the connectors. It `is_planned` if it is the row's prompt."""
        if self.connectors:  # they may change anything in place, and the data set must stay as it is
            episode.columns = deepcopy(episode.columns)
        self._observe(episode, episode.observations.pop())
        if self._observers or episode.tokens == PLACEHOLDER_TOKENS or not is_planned:
            episode.tokens = self._fitted(Prompt(episode.prompt, episode.columns, episode.origin))[0]
            episode.is_action = [False] * len(episode.tokens)

    def with_completion(self, index: int, completion: str) -> Episode:
        """An episode of row `index` with a completion that was not sampled, for a reward to score."""
        episode = self.reset(index)
        self.open(episode)
        ids = self.tokenizer.encode(completion, add_special_tokens=False)
        episode.completion = completion
        episode.tokens += ids
        episode.is_action += [True] * len(ids)
        return episode

    def _take_action(self, episode: Episode) -> None:
        """Record the finished turn's length, and put its text through the connectors."""
        episode.turn_lengths.append(sum(episode.is_action) - sum(episode.turn_lengths))
        for connector in self.connectors:
            text = connector.action(episode.completion, episode)
            if not isinstance(text, str):
                raise _wrong_result(connector, "action", text, "the text")
            episode.completion = text

    def _end_episode(self, episode: Episode) -> None:
        """Put the action, and the final observation, through the connectors."""
        episode.ending = episode.ending or "budget"
        self._take_action(episode)
        prompt = self.prompts[episode.prompt_index].content
        answer = episode.completion
        self._observe(episode, prompt + answer if isinstance(prompt, str) else with_answer(prompt, answer))

    def _observe(self, episode: Episode, observation: Observation) -> None:
        """Append a copy of the observation to the episode, and put it through the connectors."""
        episode.observations.append(deepcopy(observation))
        for connector in self._observers:
            episode.observations[-1] = _observed(connector, episode.observations[-1], episode)


def _without_calls(work: Callable[[Episode], None]) -> Callable[[Episode], Calls]:
    def generator(episode: Episode) -> Calls:
        work(episode)
        yield from ()

    return generator


def is_order_sensitive(connector: Connector) -> bool:
    """Whether its saved state may change as episodes pass through it. One that can be rehearsed has no such effect."""
    sees_turns = overrides(connector, "action") or (overrides(connector, "observation") and not connector.rehearse)
    return sees_turns and overrides(connector, "state_dict")


def _observed(connector: Connector, observation: Observation, episode: Episode) -> Observation:
    result = connector.observation(observation, episode)
    if not isinstance(result, str | list):
        raise _wrong_result(connector, "observation", result, "the text, or the list of messages")
    where = f"{episode.origin}, after {type(connector).__name__}"
    if not episode.turn_lengths:
        return checked_content(result, where)
    try:
        return result if episode.ending else reply_of(result)
    except BadContent as error:
        raise UsageError(f"{where}{error.args[0]}: {error.args[1]}") from None


def shape_reward(connector: Connector, episode: Episode) -> Scores:
    """The episode's scores after this connector. A result that is not finite makes the episode invalid."""
    scores = episode.scores
    if scores.reward is None:
        return scores
    result = connector.reward(scores.reward, episode)
    try:
        if result is None:
            raise TypeError
        reward = finite(result)
    except TypeError:
        raise _wrong_result(connector, "reward", result, "a number") from None
    if reward is None or abs(reward) > LARGEST_SCORE:
        failure = Failure(f"the connector {type(connector).__name__} returned {result}")
        return scores._replace(score=None, reward=None, failure=failure)
    return scores._replace(reward=reward)


def _wrong_result(connector: Connector, method: str, result: Any, wanted: str) -> UsageError:
    return UsageError(f"{type(connector).__name__}.{method} returned {result!r:.60}. Make it return {wanted}.")
