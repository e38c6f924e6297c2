"""The single-turn environment."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rlhf.chat.completions import CompletionDecoder
from rlhf.chat.messages import as_messages
from rlhf.chat.renderer import ROW_OPTIONS
from rlhf.config.base import as_list
from rlhf.config.env import EnvSettings
from rlhf.data.prompts import read_prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Ending, Episode, EpisodeId, Observation, Prompt
from rlhf.errors import UsageError
from rlhf.inference.stop_strings import ends_with_stop_string

log = logging.getLogger(__name__)

ALWAYS_ENCODED = 1000  # prompts, at start-up


class TextEnv:
    """A tokenizer and a prompt data set. `reset` starts an episode, and `step` adds the policy's tokens to it.

    It keeps nothing about running episodes, so any number of them can run at once.

    `settings` are `prompt_format`, `chat_template_kwargs`, `system_prompt`, `max_new_tokens`, `max_prompt_tokens` and
    `stop`. `context_length` is the model's, against which every prompt is checked now.
    """

    def __init__(self, tokenizer: Any, prompts: Any, *, context_length: int | None = None, **settings: Any) -> None:
        self.tokenizer = tokenizer
        self.prompts = read_prompts(prompts)
        self._settings = EnvSettings(**settings)
        self.encoder = PromptEncoder(tokenizer, self._settings)
        syntax = self.encoder.renderer.syntax if self.chat or self._is_rendered() else None
        self._decoder = CompletionDecoder(self.encoder.markup, syntax, self._marks_of_connectors())
        named_ids, self.stop_strings = self._stops(self._settings.stop)
        end_of_turn = self.encoder.end_of_turn(self.prompts[0].content)
        self.stop_ids = named_ids | ({self.encoder.marker_id(end_of_turn)} if end_of_turn else set())
        # Any other stop follows from the template, which a run's fingerprint holds too.
        self.fingerprinted_stop_ids = named_ids | set(as_list(self.encoder.closing_id()))
        self._context_length = context_length
        self.truncated = self._check_all()

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def chat(self) -> bool:
        return self.encoder.chat

    @property
    def max_new_tokens(self) -> int:
        return self._settings.max_new_tokens

    def reset(self, index: int, *, id: EpisodeId = EpisodeId(), group: int = 0) -> Episode:  # noqa: B008
        """A new episode that holds the prompt of row `index`."""
        prompt = self.prompts[index]
        return self._episode(prompt, index, id, group, self._planned_tokens(prompt))

    @staticmethod
    def _episode(prompt: Prompt, index: int, id: EpisodeId, group: int, tokens: list[int]) -> Episode:
        row: dict[str, Any] = {"observations": [prompt.content], "columns": dict(prompt.columns)}
        return Episode(id, index, group, tokens, [False] * len(tokens), origin=prompt.origin, **row)

    def step(self, episode: Episode, actions: Iterable[int]) -> Episode:
        """Add the token ids to the episode, up to and including the one that ends it, and return the episode."""
        if episode.ending is not None:
            raise UsageError("This episode has ended. Call reset for a new one.")
        turn = episode.actions[sum(episode.turn_lengths) :]
        prompt = episode.tokens[: len(episode.tokens) - len(turn)]
        for action in map(int, actions):
            turn.append(action)
            episode.tokens.append(action)
            episode.is_action.append(True)
            episode.ending = self.ending(prompt, turn)
            if episode.ending is not None:
                break
        text = self.text_after(prompt, turn[:-1] if episode.ending == "stop_token" else turn)
        episode.raw_completion = text[: min((text.find(s) for s in self.stop_strings if s in text), default=None)]
        last = as_messages(episode.observations[-1])[-1]
        prefill = last["content"] if last["role"] == "assistant" else ""
        episode.completion = self._decoder.completion(episode.raw_completion, prompt, prefill)
        return episode

    def ending(self, prompt: Sequence[int], turn: Sequence[int]) -> Ending | None:
        """How the newest token of `turn` ends it, if it does."""
        if turn[-1] in self.stop_ids:
            return "stop_token"
        if ends_with_stop_string(self._decoder, prompt, turn, self.stop_strings):
            return "stop_string"
        return "length" if len(turn) >= self.max_new_tokens else None

    def text_after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """What `tokens` add to the text of those `before` them."""
        return self._decoder.text_after(before, tokens)

    def _is_rendered(self) -> bool:
        return self.encoder.is_rendered(self.prompts[0].content)

    def _marks_of_connectors(self) -> list[str]:
        """Special tokens in these stay in a completion's text."""
        return []

    def _stops(self, stops: Sequence[int | str]) -> tuple[set[int], list[str]]:
        if "" in stops:
            raise UsageError("stop holds an empty string, which would end every completion at once. Remove it.")
        special = self.encoder.markup.special  # these seldom show in decoded text, so they are matched by id
        resolved = [special.get(stop, stop) if isinstance(stop, str) else stop for stop in stops]
        candidates = [*resolved, self.tokenizer.eos_token_id]
        return {id for id in candidates if isinstance(id, int)}, [text for text in resolved if isinstance(text, str)]

    def _check_all(self) -> int:
        """Returns how many are truncated. A token holds at least a byte, so a short prompt need not be encoded."""
        limit, context = self._settings.max_prompt_tokens, self._context_length
        room = min(limit or math.inf, (context or math.inf) - self.max_new_tokens)
        markup: dict[object, int] = {}  # the tokens around the text, for each sequence of roles
        truncated, suspect_words = 0, self._suspect_words()
        has_options = any(name in self.prompts[0].columns for name in ROW_OPTIONS)
        for row, content in enumerate(self._first_contents()):
            if content is None:
                continue
            if isinstance(content, str):
                text, kind, is_plain = content, tuple[str, ...](), True
            else:
                text, kind = "".join(m["content"] for m in content), tuple(m["role"] for m in content)
                is_plain = all(len(message) == 2 for message in content)
            is_plain = is_plain and not has_options and not self.encoder.is_rendered(as_messages(content)[-1:])
            is_sure = row >= ALWAYS_ENCODED and is_plain and markup.get(kind, math.inf) + len(text.encode()) < room
            if not is_sure or (suspect_words and any(word in text for word in suspect_words)):
                prompt = replace(self.prompts[row], content=content)
                truncated += self._fitted(prompt)[1]
                if kind not in markup:
                    bare = "a" if isinstance(content, str) else [message | {"content": "a"} for message in content]
                    markup[kind] = len(self.encoder.encode(replace(prompt, content=bare)))
        if truncated:
            log.warning(f"{truncated} of {len(self)} prompts lost their beginning to max_prompt_tokens ({limit}).")
        if not self.chat and markup.keys() - {(), ("user",)}:
            log.warning("No chat template is in use, so conversations are written as 'Human:' and 'Assistant:' turns.")
        return truncated

    def _first_contents(self) -> Iterable[Observation | None]:
        """What the policy will first read of each row, where that is known."""
        return self.prompts.contents()

    def _suspect_words(self) -> list[str]:
        """A prompt that holds one is encoded at start-up, however short."""
        return []

    def _planned_tokens(self, prompt: Prompt) -> list[int]:
        return self._fitted(prompt)[0]

    def _fitted(self, prompt: Prompt) -> tuple[list[int], bool]:
        """The prompt's ids, and whether they have lost their beginning."""
        limit, encoder = self._settings.max_prompt_tokens, self.encoder
        ids, is_cut = (encoder.encode(prompt), False) if limit is None else encoder.encode_ending(prompt, limit)
        self._check_length(prompt, len(ids))
        return ids, is_cut

    def _check_length(self, prompt: Prompt, length: int) -> None:
        new, context_length = self.max_new_tokens, self._context_length
        if length == 0:
            raise UsageError(f"{prompt.origin}: the tokenizer finds no token in this prompt. Remove the row.")
        if context_length is not None and length + new > context_length:
            room = context_length - new
            other_fix = f", shorten the prompt, or set max_prompt_tokens to {room} to keep its end" if room > 0 else ""
            raise UsageError(
                f"{prompt.origin}: the prompt's {length} tokens and max_new_tokens ({new}) do not fit the model's "
                f"context of {context_length}. Lower max_new_tokens{other_fix}."
            )
