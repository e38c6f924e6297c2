"""`TextEnv` is the single-turn environment, on which the others build."""

import logging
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

UNLIMITED = 2**62  # tokens
ALWAYS_ENCODED = 1000  # this many prompts are encoded at start-up, even if they are sure to fit


def new_episode(prompt: Prompt, tokens: list[int], id: EpisodeId, index: int = 0, group: int = 0) -> Episode:
    return Episode(
        id,
        index,
        group,
        tokens,
        [False] * len(tokens),
        observations=[prompt.content],
        columns=dict(prompt.columns),
        origin=prompt.origin,
    )


class TextEnv:
    """A tokenizer and a prompt data set. `reset` starts an episode, and `step` adds the policy's tokens to it.

    It keeps nothing about running episodes, so any number of them can run at once.

    `settings` are `prompt_format`, `chat_template_kwargs`, `system_prompt`, `max_new_tokens`, `max_prompt_tokens` and
    `stop`. `context_length` is the model's, against which every prompt is checked now.
    """

    max_turns = 1
    has_environment = False  # a user's own, which gives rewards, and may make different tasks of one prompt
    _kept_marks: Sequence[str] = ()  # special tokens in these texts stay in a completion
    _suspect_words: Sequence[str] = ()  # a prompt that holds one of these is encoded at start-up, however short

    def __init__(self, tokenizer: Any, prompts: Any, *, context_length: int | None = None, **settings: Any) -> None:
        self.tokenizer = tokenizer
        self.prompts = read_prompts(prompts)
        self._settings = EnvSettings(**settings)
        self.encoder = PromptEncoder(tokenizer, self._settings)
        self.chat = self.encoder.chat
        self.max_new_tokens = self._settings.max_new_tokens
        first = self.prompts[0].content
        syntax = self.encoder.renderer.syntax if self.chat or self.encoder.is_rendered(first) else None
        self.decoder = CompletionDecoder(self.encoder.markup, syntax, self._kept_marks)

        if "" in self._settings.stop:
            raise UsageError("stop holds an empty string, which would end every completion at once. Remove it.")
        special = self.encoder.markup.special  # these seldom show in decoded text, so they are matched by id
        stops = [special.get(stop, stop) if isinstance(stop, str) else stop for stop in self._settings.stop]
        self.stop_strings = [stop for stop in stops if isinstance(stop, str)]
        named_ids = {stop for stop in [*stops, tokenizer.eos_token_id] if isinstance(stop, int)}
        end_of_turn = self.encoder.end_of_turn(first)
        self.stop_ids = named_ids | ({self.encoder.marker_id(end_of_turn)} if end_of_turn else set())
        # Any other stop follows from the template, which a run's fingerprint holds too.
        self.fingerprinted_stop_ids = named_ids | set(as_list(self.encoder.closing_id()))

        self._context_length = context_length or UNLIMITED
        self.truncated = self._check_all()

    def __len__(self) -> int:
        return len(self.prompts)

    def reset(self, index: int, *, id: EpisodeId = EpisodeId(), group: int = 0) -> Episode:  # noqa: B008
        """A new episode that holds the prompt of row `index`."""
        prompt = self.prompts[index]
        return new_episode(prompt, self._planned_tokens(prompt), id, index, group)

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
        text = self.decoder.text_after(prompt, turn[:-1] if episode.ending == "stop_token" else turn)
        first_stop = min((text.find(stop) for stop in self.stop_strings if stop in text), default=None)
        episode.raw_completion = text[:first_stop]
        last = as_messages(episode.observations[-1])[-1]
        prefill = last["content"] if last["role"] == "assistant" else ""
        episode.completion = self.decoder.completion(episode.raw_completion, prompt, prefill)
        return episode

    def ending(self, prompt: Sequence[int], turn: Sequence[int]) -> Ending | None:
        """How the newest token of `turn` ends it, if it does."""
        if turn[-1] in self.stop_ids:
            return "stop_token"
        if ends_with_stop_string(self.decoder, prompt, turn, self.stop_strings):
            return "stop_string"
        return "length" if len(turn) >= self.max_new_tokens else None

    def _check_all(self) -> int:
        """Check that every prompt fits, and return how many are truncated.

        A token holds at least a byte, so a prompt of few bytes need not be encoded.
        """
        limit = self._settings.max_prompt_tokens
        room = min(limit or UNLIMITED, self._context_length - self.max_new_tokens)
        overhead: dict[object, int] = {}  # the tokens around the text, for each sequence of roles
        truncated = 0
        has_options = any(name in self.prompts[0].columns for name in ROW_OPTIONS)
        for row, content in enumerate(self._first_contents()):
            if content is None:
                continue
            messages = as_messages(content)
            text = "".join(message["content"] for message in messages)
            roles = () if isinstance(content, str) else tuple(message["role"] for message in messages)
            surely_fits = (
                row >= ALWAYS_ENCODED
                and not has_options
                and all(len(message) == 2 for message in messages)  # only a role and a content
                and not self.encoder.is_rendered(messages[-1:])
                and overhead.get(roles, UNLIMITED) + len(text.encode()) < room
            )
            if not surely_fits or any(word in text for word in self._suspect_words):
                prompt = replace(self.prompts[row], content=content)
                truncated += self._fitted(prompt)[1]
                if roles not in overhead:
                    bare = [message | {"content": "a"} for message in messages] if roles else "a"
                    overhead[roles] = len(self.encoder.encode(replace(prompt, content=bare)))
        if truncated:
            log.warning(f"{truncated} of {len(self)} prompts lost their beginning to max_prompt_tokens ({limit}).")
        if not self.chat and overhead.keys() - {(), ("user",)}:
            log.warning("No chat template is in use, so conversations are written as 'Human:' and 'Assistant:' turns.")
        return truncated

    def _first_contents(self) -> Iterable[Observation | None]:
        """What the policy will first read of each row, where that is known."""
        return self.prompts.contents()

    def _planned_tokens(self, prompt: Prompt) -> list[int]:
        return self._fitted(prompt)[0]

    def _fitted(self, prompt: Prompt) -> tuple[list[int], bool]:
        """The prompt's ids, and whether they have lost their beginning. Refuses a prompt that does not fit."""
        limit = self._settings.max_prompt_tokens
        ids, is_cut = self.encoder.encode_ending(prompt, limit) if limit else (self.encoder.encode(prompt), False)
        if not ids:
            raise UsageError(f"{prompt.origin}: the tokenizer finds no token in this prompt. Remove the row.")
        room = self._context_length - self.max_new_tokens
        if len(ids) > room:
            other_fix = f", shorten the prompt, or set max_prompt_tokens to {room} to keep its end" if room > 0 else ""
            raise UsageError(
                f"{prompt.origin}: the prompt's {len(ids)} tokens and max_new_tokens ({self.max_new_tokens}) do not "
                f"fit the model's context of {self._context_length}. Lower max_new_tokens{other_fix}."
            )
        return ids, is_cut
