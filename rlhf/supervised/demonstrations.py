"""A prompt with its answer → token ids, and which of them are the assistant's."""

import logging
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlhf.chat.messages import REASONING_KEYS, as_messages
from rlhf.chat.omissions import refuse_omissions
from rlhf.chat.turns import RenderedTurn, answer_indices, is_trained, turns
from rlhf.data.prompts import Prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Message, Prompt
from rlhf.errors import UsageError

log = logging.getLogger(__name__)


@dataclass
class Text:
    tokens: array
    is_action: bytearray

    def add(self, ids: list[int], are_actions: bool) -> None:
        self.tokens.extend(ids)
        self.is_action.extend([are_actions] * len(ids))


class Demonstration(NamedTuple):
    cluster: object  # the same for copies of a prompt
    texts: list[Text]
    origin: str


def encode_all(rows: Prompts, column: str, encoder: PromptEncoder, limit: int | None, name: str) -> list[Demonstration]:
    """A text that is too long loses its end."""
    examples, cut = [], 0
    for row, cluster in zip(rows, rows.clusters(), strict=True):
        whole = _texts(row, as_messages(row.columns[column], "assistant"), encoder, limit)
        kept = [Text(text.tokens[:limit], text.is_action[:limit]) for text in whole if any(text.is_action[:limit])]
        examples += [Demonstration(cluster, kept, row.origin)] if kept else []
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


def _texts(row: Prompt, answer: list[Message], encoder: PromptEncoder, limit: int | None) -> list[Text]:
    conversation = encoder.conversation(row, answer) if encoder.chat else None
    messages = conversation.messages if conversation else [*as_messages(row.content), *answer]
    trained = {place for place in answer_indices(messages) if is_trained(messages[place])}
    if not trained:
        return []
    if conversation:
        refuse_omissions(conversation, trained)
    texts: list[Text] = []
    earlier = ""
    for turn in turns(conversation, max(trained)) if conversation else _plain_turns(row, messages, trained, encoder):
        context, said = encoder.markup.encode_pieces([turn.context, turn.answer], earlier if turn.continues else "")
        if not turn.continues:
            context = context if conversation else encoder.with_bos(context)
            if not context:
                raise UsageError(f"{row.origin}: the tokenizer finds no token in this prompt. Remove the row.")
            texts.append(Text(array("i"), bytearray()))
        texts[-1].add(context, are_actions=False)
        # Only a new question makes a template shorten the past, so no later answer would fit either.
        is_past_the_limit = limit and len(texts[-1].tokens) >= limit and messages[turn.place - 1]["role"] == "user"
        texts[-1].add(said, are_actions=turn.place in trained)
        if is_past_the_limit:
            break
        earlier = turn.answer
    return texts


def _plain_turns(
    row: Prompt, messages: Sequence[Message], trained: set[int], encoder: PromptEncoder
) -> Iterator[RenderedTurn]:
    """Without a chat template each answer ends with the EOS, which no later prompt holds. So each is its own text."""
    encoder.refuse_structure(messages, row.origin)
    encoder.refuse_structure(
        [m if place in trained else {} for place, m in enumerate(messages)], row.origin, REASONING_KEYS
    )
    end = encoder.end_of_turn(row.content) or encoder.tokenizer.eos_token
    for place in sorted(trained):
        follows_an_answer = messages[place - 1]["role"] == "assistant"  # which must not pass for a prefill
        opening = as_messages("", "assistant") if follows_an_answer else []
        context = encoder.text(replace(row, content=[*messages[:place], *opening]))
        answer = messages[place]["content"]
        if answer.rstrip().endswith(end):  # such files often have it already
            answer = answer.rstrip().removesuffix(end)
        space = " " if context.endswith("\n\nAssistant:") and not answer[:1].isspace() else ""
        # What continues a lone text is no message either, so a special token's name in it is that token.
        is_lone = len(messages) == 2 and encoder.settings.system_prompt is None
        tokens = encoder.markup.markers.keys() - (() if encoder.is_rendered(row.content) else {end})
        yield RenderedTurn(place, context, space + encoder.markup.escaped(answer, keep=tokens if is_lone else ()) + end)
