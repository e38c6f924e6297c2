"""This finds the action on which the score of a span of text falls."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from rlhf.chat.completions import DECODE_CONTEXT
from rlhf.env.text import TextEnv
from rlhf.episode import Episode, Span

log = logging.getLogger(__name__)

BLOCK_TOKENS = 32


class _TurnText:
    """A turn's text, cut into blocks at the ends of characters, so that finding an offset decodes only one block."""

    def __init__(self, env: TextEnv, before: Sequence[int], actions: Sequence[int]) -> None:
        self._decode = cache(lambda start, end: env.decoder.text_after([] if start else before, actions[start:end]))
        self.text = self._decode(0, len(actions))
        self._starts = [0]  # each block's first action, and at last the end of the turn
        self._offsets = [0]  # each block's first character
        size = BLOCK_TOKENS
        while self._starts[-1] + size + DECODE_CONTEXT < len(actions):
            earliest_end = self._starts[-1] + size
            for end in range(earliest_end, earliest_end + DECODE_CONTEXT):
                piece = self._block_text(len(self._starts) - 1, end)
                if piece and self.text.startswith(piece, self._offsets[-1]) and not piece.endswith("\ufffd"):
                    self._starts.append(end)
                    self._offsets.append(self._offsets[-1] + len(piece))
                    size = BLOCK_TOKENS
                    break
            else:  # no character ends here
                size *= 2
        self._starts.append(len(actions))

    def _block_text(self, block: int, end: int) -> str:
        """The text from a block's start up to the action `end`. How it reads may depend on the block before it."""
        if block == 0:
            return self._decode(0, end)
        earlier = self._starts[block - 1]
        return self._decode(earlier, end)[len(self._decode(earlier, self._starts[block])) :]

    def action_at(self, characters: int) -> int:
        """The first action with which this many characters of the text are complete."""
        block = max(bisect_left(self._offsets, characters) - 1, 0)
        start, end = self._starts[block : block + 2]
        wanted = self.text[self._offsets[block] : characters]

        def is_complete(by: int) -> bool:
            """Under byte fallback, an unfinished character also garbles those before it until it is whole."""
            ends = range(by, max(by - DECODE_CONTEXT, start), -1)
            return any(self._block_text(block, stop).startswith(wanted) for stop in ends)

        return start + bisect_left(range(start + 1, end), True, key=is_complete)


def credit_spans(env: TextEnv, episode: Episode, spans: Sequence[Span]) -> dict[int, float]:
    """Action → the environment's reward for it, plus the scores of the spans whose text it completes.

    The ids are decoded, and never encoded again.
    """
    credits = dict(episode.dialogue.step_rewards)
    if not spans:
        return credits
    positions = episode.action_positions
    actions = episode.actions
    starts = [0, *accumulate(episode.turn_lengths)]
    turns = []
    for start, end in pairwise(starts):
        before = episode.tokens[max(positions[start] - DECODE_CONTEXT, 0) : positions[start]]
        turns.append(_TurnText(env, before, actions[start:end]))
    offset = _offset(episode.raw_completion, episode.completion)
    # The steps of a lone turn are sought only in what the reward read, such as after any stripped reasoning.
    beginning = (0, max(offset or 0, 0) if len(turns) == 1 else 0)
    cursors: dict[str, tuple[int, int]] = {}  # for each reward, the turn and character at which its last step ended
    for reward, place, score in spans:
        if isinstance(place, int):
            location = None if offset is None else (len(turns) - 1, max(offset + place, 0))
        elif location := _next_occurrence(place, turns, *cursors.get(reward, beginning)):
            cursors[reward] = location
        if location is None:
            _warn_of_lost_span(reward)
        else:
            turn, characters = location
            action = starts[turn] + turns[turn].action_at(characters)
            credits[action] = credits.get(action, 0) + score
    return credits


def _offset(raw: str, read: str) -> int | None:
    """Where the text that was `read` begins in the `raw` one. Either end may be cut, or a mark put before it."""
    if raw.endswith(read) or read.endswith(raw):
        return len(raw) - len(read)
    return raw.find(read) if read in raw else None


def _next_occurrence(step: str, turns: list[_TurnText], first_turn: int, start: int) -> tuple[int, int] | None:
    """The turn in which the step's text next stands, and the character at which it ends."""
    for turn in range(first_turn, len(turns)):
        index = turns[turn].text.find(step, start)
        if index >= 0:
            return turn, index + len(step)
        start = 0
    return None


@cache
def _warn_of_lost_span(reward: str) -> None:
    log.warning(
        f"The reward '{reward}' scored a span that is not in the text as the policy wrote it, or a step out of order. "
        "Such a score goes to the last token."
    )
