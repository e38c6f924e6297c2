"""Where the score of a span of text falls among an episode's actions."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from rlhf.chat.completions import DECODE_CONTEXT
from rlhf.env.text import TextEnv
from rlhf.episode import Episode, Span

log = logging.getLogger(__name__)

BLOCK = 32  # tokens


class _TurnText:
    """A turn's text, cut into blocks at the ends of characters. Finding a place then decodes one block, and not all."""

    def __init__(self, env: TextEnv, before: Sequence[int], actions: Sequence[int]) -> None:
        self._env = env
        self._before = before
        self._actions = actions
        self.text = env.text_after(before, actions)
        self._starts = [0]  # each block's first action
        self._offsets = [0]  # and its first character
        self._decoded: dict[tuple[int, int], str] = {}
        self._find_blocks()

    def _find_blocks(self) -> None:
        size = BLOCK
        while (start := self._starts[-1]) + size + DECODE_CONTEXT < len(self._actions):
            for end in range(start + size, start + size + DECODE_CONTEXT):
                piece = self._block_text(len(self._starts) - 1, end)
                if piece and self.text.startswith(piece, self._offsets[-1]) and not piece.endswith("\ufffd"):
                    self._starts.append(end)
                    self._offsets.append(self._offsets[-1] + len(piece))
                    size = BLOCK
                    break
            else:  # no character ends here
                size *= 2

    def _block_text(self, block: int, end: int) -> str:
        """From a block's start to the action before `end`. How it reads may depend on the block before it."""
        if block == 0:
            return self._decode(0, end)
        earlier = self._starts[block - 1]
        return self._decode(earlier, end)[len(self._decode(earlier, self._starts[block])) :]

    def _decode(self, start: int, end: int) -> str:
        if (start, end) not in self._decoded:
            self._decoded[start, end] = self._env.text_after([] if start else self._before, self._actions[start:end])
        return self._decoded[start, end]

    def action_at(self, characters: int) -> int:
        """The first with which so many characters are complete."""
        block = max(bisect_left(self._offsets, characters) - 1, 0)
        start = self._starts[block]
        end = self._starts[block + 1] if block + 1 < len(self._starts) else len(self._actions)
        wanted = self.text[self._offsets[block] : characters]

        def is_complete(by: int) -> bool:
            """Under byte fallback, an unfinished character also garbles those before it until it is whole."""
            ends = range(by, max(by - DECODE_CONTEXT, start), -1)
            return any(self._block_text(block, own).startswith(wanted) for own in ends)

        return start + bisect_left(range(start + 1, end), True, key=is_complete)


def credit_spans(env: TextEnv, episode: Episode, spans: Sequence[Span]) -> dict[int, float]:
    """Action → the environment's reward for it, plus the scores of the spans whose text it completes.

    The ids are decoded, and never encoded again.
    """
    credits = dict(episode.dialogue.step_rewards)
    if not spans:
        return credits
    positions, actions = episode.action_positions, episode.actions
    starts = [0, *accumulate(episode.turn_lengths)]
    turns = []
    for start, end in pairwise(starts):
        before = episode.tokens[max(positions[start] - DECODE_CONTEXT, 0) : positions[start]]
        turns.append(_TurnText(env, before, actions[start:end]))
    texts = [turn.text for turn in turns]
    raw, read = episode.raw_completion, episode.completion
    offset = _offset(raw, read)
    cursors: dict[str, tuple[int, int]] = {}  # for each reward, the turn and character at which its last step ended
    for reward, place, score in spans:
        if isinstance(place, int):
            found = None if offset is None else (len(turns) - 1, max(offset + place, 0))
        elif found := _next_occurrence(
            place, texts, *cursors.get(reward, (0, max(offset or 0, 0) * (len(turns) == 1)))
        ):
            cursors[reward] = found
        if found is None:
            _point_out(reward)
        else:
            turn, characters = found
            action = starts[turn] + turns[turn].action_at(characters)
            credits[action] = credits.get(action, 0) + score
    return credits


def _offset(raw: str, read: str) -> int | None:
    """Where the text that was `read` begins in the `raw` one. Either end may be cut, or a mark put before it."""
    if raw.endswith(read) or read.endswith(raw):
        return len(raw) - len(read)
    return raw.find(read) if read in raw else None


def _next_occurrence(step: str, texts: list[str], first_turn: int, start: int) -> tuple[int, int] | None:
    for turn in range(first_turn, len(texts)):
        if (found := texts[turn].find(step, start if turn == first_turn else 0)) >= 0:
            return turn, found + len(step)
    return None


@cache
def _point_out(reward: str) -> None:
    log.warning(
        f"The reward '{reward}' scored a span that is not in the text as the policy wrote it, or a step out of order. "
        "Such a score goes to the last token."
    )
