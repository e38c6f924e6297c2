"""Episodes → the lines of samples.jsonl."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, Literal

from rlhf.episode import Episode, EpisodeId, Failure
from rlhf.metrics.summary import finite, strict_json
from rlhf.redaction import without_known_secrets
from rlhf.session.truncation import LONGEST_NOTICE, cut, cut_messages

LOGGED = {"train": 4, "eval": 32}  # the first so many valid episodes, and as many invalid ones
BYTES_OF_A_CHARACTER = 4
LONGEST_TEXT = 16_000  # characters of a sample's prompt, completion, messages and tokens, each
MOST_TOKENS = 4_096
MOST_PARTS = 64

Sample = dict[str, Any]


def sample_of(episode: Episode, limit: int = LONGEST_TEXT) -> Sample:
    """A tool's reply may quote its key, and a sample also goes to trackers, checkpoints and the terminal."""
    prompt = episode.prompt
    sample: Sample = {
        "prompt": cut(prompt, limit) if isinstance(prompt, str) else cut_messages(prompt, limit),
        "completion": cut(episode.completion, limit),
    }
    if episode.raw_completion != episode.completion:
        sample["raw_completion"] = cut(episode.raw_completion, limit)
    if episode.messages:
        sample["messages"] = strict_json(cut_messages(episode.messages + episode.dialogue.last_reply, limit))
    sample["reward"] = episode.score
    if episode.parts:
        names = sorted(episode.parts, key=lambda name: "/" in name)  # each reward's score before its other figures
        sample["parts"] = {cut(name, 200): finite(episode.parts[name]) for name in names[:MOST_PARTS]}
    if episode.scores.judges:
        sample["judges"] = {
            name: None if isinstance(own, Failure) else own for name, own in episode.scores.judges.items()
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
    valid, invalid = [e for e in episodes if e.score is not None], [e for e in episodes if e.failure]
    place = {"split": split} | ({"held_out": held_out} if held_out else {})
    return [
        *(place | sample_of(e) | _by_token(e, tokenizer, advantages.get(e.id, ())) for e in valid[: LOGGED[split]]),
        *(place | sample_of(episode) for episode in invalid[: LOGGED[split]]),
    ]


def _by_token(episode: Episode, tokenizer: Any, advantages: Sequence[float]) -> Sample:
    """From the first action on. What the policy only read between two turns is one piece, without figures."""
    pieces: list[tuple[int, int | None]] = []  # where each ends, and which action it is
    first, actions = episode.is_action.index(True), 0
    for is_action, run in groupby(range(first, len(episode.tokens)), episode.is_action.__getitem__):
        ends = [position + 1 for position in run]
        pieces += [(end, actions + n) for n, end in enumerate(ends)] if is_action else [(ends[-1], None)]
        actions += len(ends) * is_action
    texts = _texts(tokenizer, episode.tokens, first, [end for end, _ in pieces[:MOST_TOKENS]])
    texts = [cut(text, LONGEST_TEXT // 8) for text in without_known_secrets(texts)]
    shown = sum(length <= LONGEST_TEXT for length in accumulate(map(len, texts)))
    if shown < len(pieces):
        texts[shown:] = [f"[… {len(episode.tokens) - pieces[shown - 1][0]:,} tokens cut …]"]
        pieces[shown:] = [(len(episode.tokens), None)]
    figures = {"token_kls": episode.stats.kls, "token_advantages": advantages}
    return {"tokens": texts} | {
        key: [None if action is None else finite(float(f"{own[action]:.3g}")) for _, action in pieces]
        for key, own in figures.items()
        if len(own)
    }


def _texts(tokenizer: Any, ids: list[int], start: int, ends: Sequence[int]) -> list[str]:
    """A character of several tokens goes to its last. Each piece is decoded after its neighbour, for the space."""

    def decode(begin: int, end: int) -> str:
        return tokenizer.decode(ids[begin:end], clean_up_tokenization_spaces=False)

    texts, context = [], max(start - 1, 0)
    for end in ends:
        before, joined = decode(context, start), decode(context, end)
        if joined.endswith("\ufffd") and end - start < BYTES_OF_A_CHARACTER and end < ends[-1]:
            texts.append("")
        else:
            texts.append(joined[len(before) :] if joined.startswith(before) else decode(start, end))
            context, start = start, end
    return texts
