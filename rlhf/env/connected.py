"""The text environment, with the connectors between it and the policy."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from rlhf.data.prompts import checked_content
from rlhf.env.text import TextEnv
from rlhf.episode import Episode, EpisodeId, Failure, Observation, Prompt
from rlhf.errors import UsageError
from rlhf.hooks.interfaces import Connector, overrides
from rlhf.metrics.summary import finite
from rlhf.rewards.reward import LARGEST_SCORE

UNKNOWN = [0]  # the tokens of a prompt that cannot be encoded as it stands
MEASURED = 2000  # prompts


class ConnectedEnv(TextEnv):
    """`reset` gives an episode whose tokens are good for planning. `open` makes them final."""

    def __init__(
        self, tokenizer: Any, prompts: Any, connectors: Sequence[Connector], vocabulary_size: int, **settings: Any
    ) -> None:
        self.connectors, self._vocabulary_size = connectors, vocabulary_size
        self._observers = [connector for connector in connectors if overrides(connector, "observation")]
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

    def _suspect_words(self) -> list[str]:
        added = self.tokenizer.added_tokens_decoder
        return [token.content for id, token in added.items() if id >= self._vocabulary_size]

    def _planned_tokens(self, prompt: Prompt) -> list[int]:
        try:
            return self._fitted(prompt)[0]
        except UsageError:  # a connector may be what makes it fit. If not, `open` says so
            return list(UNKNOWN)

    def prompt_lengths(self) -> list[int]:
        """In tokens. Of many prompts, those of an even sample and of the longest."""
        sizes = np.fromiter((len(str(content)) for content in self.prompts.contents()), np.int64)
        rows = {*range(0, len(self), len(self) // MEASURED + 1), *np.argsort(sizes)[-MEASURED // 100 :].tolist()}
        prompts = (self.prompts[row] for row in sorted(rows))
        return [len(self._planned_tokens(replace(p, content=self._rehearsed(p) or p.content))) for p in prompts]

    def _fitted(self, prompt: Prompt) -> tuple[list[int], bool]:
        ids, truncated = super()._fitted(prompt)
        if (highest := max(ids)) >= self._vocabulary_size:  # added to the tokenizer alone, it would crash the model
            raise UsageError(
                f"{prompt.origin}: the model has no embedding for the token {self.tokenizer.decode([highest])!r}. "
                "Give the model's own tokenizer, or resize its embeddings."
            )
        return ids, truncated

    def open(self, episode: Episode) -> None:
        """Put the first observation through the connectors."""
        if self.connectors:  # they may change anything in place, and the data set must stay as it is
            episode.columns = deepcopy(episode.columns)
        self._observe(episode)
        if self._observers or episode.tokens == UNKNOWN:
            episode.tokens = self._fitted(Prompt(episode.prompt, origin=episode.origin))[0]
            episode.is_action = [False] * len(episode.tokens)

    def close_turn(self, episode: Episode) -> None:
        """After `step`: put the action, and the observation that follows from it, through the connectors."""
        episode.raw_completion = episode.completion
        for connector in self.connectors:
            text = connector.action(episode.completion, episode)
            if not isinstance(text, str):
                raise _wrong_result(connector, "action", text, "the text")
            episode.completion = text
        asked, answer = self.prompts[episode.prompt_index].content, episode.completion
        whole = asked + answer if isinstance(asked, str) else [*asked, {"role": "assistant", "content": answer}]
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
    return result if episode.ending else checked_content(result, f"{episode.origin}, after {type(connector).__name__}")


def shape_reward(connector: Connector, episode: Episode) -> None:
    """A result that is not finite makes the episode invalid, as it would from a reward."""
    if episode.reward is None:
        return
    result = connector.reward(episode.reward, episode)
    try:
        if result is None:
            raise TypeError
        episode.reward = finite(result)
    except TypeError:
        raise _wrong_result(connector, "reward", result, "a number") from None
    if episode.reward is None or abs(episode.reward) > LARGEST_SCORE:
        episode.score = episode.reward = None
        episode.failure = Failure(f"the connector {type(connector).__name__} returned {result}")


def _wrong_result(connector: Connector, method: str, result: Any, wanted: str) -> UsageError:
    return UsageError(f"{type(connector).__name__}.{method} returned {result!r:.60}. Make it return {wanted}.")
