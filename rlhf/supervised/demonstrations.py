"""A prompt with its answer → token ids, and which of them are the assistant's."""

import logging
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlhf.data.prompts import Prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Message, Observation, Prompt
from rlhf.errors import UsageError

log = logging.getLogger(__name__)


@dataclass
class Text:
    tokens: array
    is_action: bytearray


class Demonstration(NamedTuple):
    cluster: object  # the same for copies of a prompt
    texts: list[Text]


def encode_all(rows: Prompts, column: str, encoder: PromptEncoder, limit: int | None, name: str) -> list[Demonstration]:
    """A text that is too long loses its end."""
    examples, cut = [], 0
    for row, cluster in zip(rows, rows.clusters(), strict=True):
        whole = _texts(row, row.columns[column], encoder)
        kept = [Text(text.tokens[:limit], text.is_action[:limit]) for text in whole if any(text.is_action[:limit])]
        examples += [Demonstration(cluster, kept)] if kept else []
        cut += bool(kept) and kept != whole
    if not examples:
        raise UsageError(f"No row of {name} has a token of its answer within max_length ({limit}). Raise it.")
    if dropped := len(rows) - len(examples):
        log.warning(
            f"{name}: {dropped} of {len(rows)} rows were dropped: no token of an answer is in max_length ({limit})."
        )
    joints = (
        row.content[-1] + row.columns[column][0]
        for row in rows[:100]
        if isinstance(row.content, str) and isinstance(row.columns[column], str)
    )
    if not encoder.chat and 2 * sum(not any(map(str.isspace, joint)) for joint in joints) > min(len(rows), 100):
        log.warning(f"{name}: nothing parts an answer from its prompt. A template in prompt_column can add a newline.")
    if cut:
        log.warning(f"{name}: {cut} of {len(rows)} rows lost the end of their answer to max_length ({limit}).")
    return examples


def _texts(row: Prompt, answer: Any, encoder: PromptEncoder) -> list[Text]:
    """Each answer follows the very tokens that a policy would be given. Where a template rewrites the earlier turns,
    that takes a text of its own."""
    texts: list[Text] = []
    for context, message in _turns(row.content, answer):
        prompt = replace(row, content=context)
        before, answer_ids = encoder.encode(prompt), encoder.encode_answer(prompt, message)
        if not before:
            raise UsageError(f"{row.origin}: the tokenizer finds no token in this prompt. Remove the row.")
        if len(answer_ids) == 1 or message.get("weight") == 0:  # such as a tool call that the template does not write
            continue
        if not texts or texts[-1].tokens.tolist() != before[: len(texts[-1].tokens)]:
            texts.append(Text(array("i"), bytearray()))
        text, unseen = texts[-1], before[len(texts[-1].tokens) :]
        text.tokens.extend(unseen + answer_ids)
        text.is_action.extend([False] * len(unseen) + [True] * len(answer_ids))
    return texts


def _turns(prompt: Observation, answer: Any) -> Iterator[tuple[Observation, Message]]:
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [*opening, *([{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer)]
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and any(earlier["role"] != "system" for earlier in messages[:place]):
            yield prompt if place == len(opening) else messages[:place], message
