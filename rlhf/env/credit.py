"""Where the score of a span of text falls among an episode's actions."""

import logging
from bisect import bisect_left
from functools import cache
from itertools import accumulate, pairwise

from rlhf.env.text import TextEnv
from rlhf.episode import Episode

log = logging.getLogger(__name__)


def credit_spans(env: TextEnv, episode: Episode) -> None:
    """Each span's score goes to the action that completes its text. The ids are decoded, and never encoded again."""
    if not episode.spans:
        return
    positions, actions = episode.action_positions, episode.actions
    turns = list(pairwise([0, *accumulate(episode.turn_lengths)]))

    def text(turn: int, count: int | None = None) -> str:
        start, end = turns[turn]
        return env.text_after(episode.tokens[: positions[start]], actions[start:end][:count])

    def action_at(turn: int, characters: int) -> int:
        (start, end), wanted = turns[turn], texts[turn][:characters]
        return start + bisect_left(range(1, end - start), True, key=lambda count: text(turn, count).startswith(wanted))

    texts = [text(turn) for turn in range(len(turns))]
    raw, read = episode.raw_completion, episode.completion
    offset = _offset(raw, read)
    cursors: dict[str, tuple[int, int]] = {}  # for each reward, the turn and character at which its last step ended
    for reward, place, score in episode.spans:
        if isinstance(place, int):
            found = None if offset is None else (len(turns) - 1, max(offset + place, 0))
        elif found := _next_occurrence(
            place, texts, *cursors.get(reward, (0, max(offset or 0, 0) * (len(turns) == 1)))
        ):
            cursors[reward] = found
        if found is None:
            _point_out(reward)
        else:
            action = action_at(*found)
            episode.credits[action] = episode.credits.get(action, 0) + score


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
