"""The text environment, with the connectors between it and the policy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from rlhf.chat.messages import with_answer
from rlhf.data.conversations import BadContent
from rlhf.data.prompts import checked_content
from rlhf.env.connectors import StripReasoning
from rlhf.env.replies import reply_of
from rlhf.env.text import TextEnv
from rlhf.episode import Episode, EpisodeId, Failure, Observation, Prompt, Scores
from rlhf.errors import UsageError
from rlhf.hooks.interfaces import Connector, overrides
from rlhf.metrics.summary import finite
from rlhf.models.pretrained import refuse_unknown_tokens
from rlhf.rewards.reward import LARGEST_SCORE
from rlhf.utils.isolation import isolated

UNKNOWN = [0]  # the tokens of a prompt that cannot be encoded as it stands
MEASURED = 2000  # prompts


class ConnectedEnv(TextEnv):
    """`reset` gives an episode whose tokens are good for planning. `open` makes them final."""

    def __init__(
        self, tokenizer: Any, prompts: Any, connectors: Sequence[Connector], vocabulary_size: int, **settings: Any
    ) -> None:
        self.connectors, self._vocabulary_size = connectors, vocabulary_size
        self._observers = [connector for connector in connectors if overrides(connector, "observation")]
        with isolated():  # connectors are rehearsed
            super().__init__(tokenizer, prompts, **settings)

    def _first_contents(self) -> Iterable[Observation | None]:
        return map(self._rehearsed, self.prompts) if self._observers else super()._first_contents()

    def _rehearsed(self, prompt: Prompt) -> Observation | None:
        episode, content = self._episode(prompt, 0, EpisodeId(), 0, []), deepcopy(prompt.content)
        for connector in self._observers:
            if not connector.rehearse:
                return None
            content = _observed(connector, content, episode)
        return content

    def _marks_of_connectors(self) -> list[str]:
        return [own.start + own.end for own in self.connectors if isinstance(own, StripReasoning)]

    def _suspect_words(self) -> list[str]:
        added = self.tokenizer.added_tokens_decoder
        return [token.content for id, token in added.items() if id >= self._vocabulary_size]

    def _planned_tokens(self, prompt: Prompt) -> list[int]:
        try:
            return self._fitted(prompt)[0]
        except UsageError:  # a connector may be what makes it fit. If not, `open` says so
            return list(UNKNOWN)

    @isolated()
    def prompt_lengths(self) -> list[int]:
        """In tokens. Of many prompts, those of an even sample and of the longest."""
        sizes = np.fromiter((len(str(content)) for content in self.prompts.contents()), np.int64)
        rows = {*range(0, len(self), len(self) // MEASURED + 1), *np.argsort(sizes)[-MEASURED // 100 :].tolist()}
        prompts = (self.prompts[row] for row in sorted(rows))
        return [len(self._planned_tokens(replace(p, content=self._rehearsed(p) or p.content))) for p in prompts]

    def _fitted(self, prompt: Prompt) -> tuple[list[int], bool]:
        ids, truncated = super()._fitted(prompt)
        refuse_unknown_tokens(ids, self.tokenizer, self._vocabulary_size, prompt.origin)
        return ids, truncated

    @property
    def max_turns(self) -> int:
        return 1

    @property
    def has_environment(self) -> bool:
        """A user's own, which gives rewards, and may make different tasks of one prompt."""
        return False

    @contextmanager
    def running(
        self, episodes: Sequence[Episode], seed: int, budget: int | None
    ) -> Iterator[Callable[[Sequence[Episode]], None]]:
        """Opens the episodes. Yields what to call after each round of `step`, with the episodes that took part.

        `budget` is how many actions an episode may have in all.
        """

        def answer(live: Sequence[Episode]) -> None:
            for episode in live:
                self._close(episode)

        for episode in episodes:
            self.open(episode)
        yield answer

    def open(self, episode: Episode, is_planned: bool = True) -> None:
        """Put the first observation through the connectors. It `is_planned` if it is the row's prompt."""
        if self.connectors:  # they may change anything in place, and the data set must stay as it is
            episode.columns = deepcopy(episode.columns)
        self._observe(episode)
        if self._observers or episode.tokens == UNKNOWN or not is_planned:
            episode.tokens = self._fitted(Prompt(episode.prompt, episode.columns, episode.origin))[0]
            episode.is_action = [False] * len(episode.tokens)

    def with_completion(self, index: int, completion: str) -> Episode:
        """An episode of row `index` with a completion that was not sampled, for a reward to score."""
        episode = self.reset(index)
        self.open(episode)
        ids = self.tokenizer.encode(completion, add_special_tokens=False)
        episode.completion = completion
        episode.tokens = episode.tokens + ids
        episode.is_action = episode.is_action + [True] * len(ids)
        return episode

    def _take_action(self, episode: Episode) -> None:
        episode.turn_lengths.append(sum(episode.is_action) - sum(episode.turn_lengths))
        for connector in self.connectors:
            text = connector.action(episode.completion, episode)
            if not isinstance(text, str):
                raise _wrong_result(connector, "action", text, "the text")
            episode.completion = text

    def _close(self, episode: Episode) -> None:
        """Put the action, and the terminal observation, through the connectors."""
        episode.ending = episode.ending or "budget"
        self._take_action(episode)
        asked, answer = self.prompts[episode.prompt_index].content, episode.completion
        whole = asked + answer if isinstance(asked, str) else with_answer(asked, answer)
        episode.observations.append(whole)
        self._observe(episode)

    def _observe(self, episode: Episode) -> None:
        episode.observations[-1] = deepcopy(episode.observations[-1])
        for connector in self._observers:
            episode.observations[-1] = _observed(connector, episode.observations[-1], episode)


def _observed(connector: Connector, observation: Observation, episode: Episode) -> Observation:
    result = connector.observation(observation, episode)
    if not isinstance(result, str | list):
        raise _wrong_result(connector, "observation", result, "the text, or the list of messages")
    where = f"{episode.origin}, after {type(connector).__name__}"
    if not episode.turn_lengths:
        return checked_content(result, where)
    try:
        return result if episode.ending else reply_of(result)
    except BadContent as fault:
        raise UsageError(f"{where}{fault.args[0]}: {fault.args[1]}") from None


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
