"""Turns episodes into the lines of samples.jsonl."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, count, groupby
from typing import Any, Literal

from rlhf.episode import Episode, EpisodeId, Failure
from rlhf.metrics.summary import finite, strict_json
from rlhf.redaction import without_known_secrets
from rlhf.session.truncation import LONGEST_NOTICE, cut, truncate_messages

LOGGED = {"train": 4, "eval": 32}  # the first N valid episodes of a batch are logged, and the first N invalid ones
MOST_TOKENS_IN_A_CHARACTER = 4
LONGEST_TEXT = 16_000  # characters of a sample's prompt, completion, messages and tokens, each
MOST_TOKENS = 4_096
MOST_PARTS = 64

Sample = dict[str, Any]


def sample_of(episode: Episode, limit: int = LONGEST_TEXT) -> Sample:
    """Returns an episode's record, truncated and without secrets: it also goes to trackers and the terminal."""
    prompt = episode.prompt
    sample: Sample = {
        "prompt": cut(prompt, limit) if isinstance(prompt, str) else truncate_messages(prompt, limit),
        "completion": cut(episode.completion, limit),
    }
    if episode.raw_completion != episode.completion:
        sample["raw_completion"] = cut(episode.raw_completion, limit)
    if episode.messages:
        sample["messages"] = strict_json(truncate_messages(episode.messages + episode.dialogue.last_reply, limit))
    sample["reward"] = episode.score
    if episode.parts:
        names = sorted(episode.parts, key=lambda name: "/" in name)  # each reward's score before its other metrics
        sample["parts"] = {cut(name, 200): finite(episode.parts[name]) for name in names[:MOST_PARTS]}
    if episode.scores.judges:
        sample["judges"] = {
            name: None if isinstance(score, Failure) else score for name, score in episode.scores.judges.items()
        }
    return without_known_secrets(sample) | {
        "ending": episode.ending,
        "failure": episode.failure and cut(episode.failure.cause, LONGEST_NOTICE),
    }


def samples_of(
    episodes: Sequence[Episode],
    split: Literal["train", "eval"],
    tokenizer: Any,
    held_out: str = "",
    advantages: Mapping[EpisodeId, Sequence[float]] = {},
) -> list[Sample]:
    """Returns the records of the first few episodes. The valid ones also get their tokens, KLs and advantages."""
    labels = {"split": split, "held_out": held_out} if held_out else {"split": split}
    valid = [episode for episode in episodes if episode.score is not None][: LOGGED[split]]
    invalid = [episode for episode in episodes if episode.failure][: LOGGED[split]]
    samples = [sample_of(episode) | _by_token(episode, tokenizer, advantages.get(episode.id, ())) for episode in valid]
    return [labels | sample for sample in (*samples, *map(sample_of, invalid))]


def _by_token(episode: Episode, tokenizer: Any, advantages: Sequence[float]) -> Sample:
    """Splits the episode into pieces, from its first action on: each sampled token, and each observation whole."""
    pieces: list[tuple[int, int | None]] = []  # where each ends, and its index among the actions if it is one
    first = episode.is_action.index(True)
    action_index = count()
    for is_action, positions in groupby(range(first, len(episode.tokens)), episode.is_action.__getitem__):
        if is_action:
            pieces += [(position + 1, next(action_index)) for position in positions]
        else:
            pieces.append((max(positions) + 1, None))
    texts = _texts(tokenizer, episode.tokens, first, [end for end, _ in pieces[:MOST_TOKENS]])
    texts = [cut(text, LONGEST_TEXT // 8) for text in without_known_secrets(texts)]
    shown = sum(length <= LONGEST_TEXT for length in accumulate(map(len, texts)))
    if shown < len(pieces):
        texts[shown:] = [f"[… {len(episode.tokens) - pieces[shown - 1][0]:,} tokens cut …]"]
        pieces[shown:] = [(len(episode.tokens), None)]
    per_token = {"token_kls": episode.stats.kls, "token_advantages": advantages}
    return {"tokens": texts} | {
        key: [None if action is None else finite(float(f"{values[action]:.3g}")) for _, action in pieces]
        for key, values in per_token.items()
        if len(values)
    }


def _texts(tokenizer: Any, ids: list[int], start: int, ends: Sequence[int]) -> list[str]:
    """Decodes the pieces. Each is decoded after the one before it, so that its leading space is kept.

    A character that spans several tokens goes to the last of them.
    """

    def decode(begin: int, end: int) -> str:
        return tokenizer.decode(ids[begin:end], clean_up_tokenization_spaces=False)

    texts = []
    context = max(start - 1, 0)
    for end in ends:
        before = decode(context, start)
        joined = decode(context, end)
        if joined.endswith("\ufffd") and end - start < MOST_TOKENS_IN_A_CHARACTER and end < ends[-1]:
            texts.append("")
        else:
            texts.append(joined[len(before) :] if joined.startswith(before) else decode(start, end))
            context = start
            start = end
    return texts
