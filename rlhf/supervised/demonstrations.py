"""Tokenises a prompt with its answers, and marks the tokens that are in the loss."""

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
from rlhf.episode import Message, Observation, Prompt
from rlhf.errors import UsageError

log = logging.getLogger(__name__)


@dataclass
class TokenSequence:
    tokens: array
    is_action: bytearray  # the loss mask

    def add(self, ids: list[int], are_actions: bool) -> None:
        self.tokens.extend(ids)
        self.is_action.extend([are_actions] * len(ids))


class Demonstration(NamedTuple):
    cluster: object  # the same for copies of a prompt
    texts: list[TokenSequence]  # several if a later turn does not simply extend the tokens of the earlier ones
    origin: str
    row: int


def encode_demonstrations(
    rows: Prompts, column: str, encoder: PromptEncoder, limit: int | None, name: str
) -> list[Demonstration]:
    """Sequences are truncated to `limit` tokens. `column` holds the answers, and `name` is for messages."""
    examples = []
    truncated = 0
    for index, (row, cluster) in enumerate(zip(rows, rows.clusters(), strict=True)):
        whole = encode_row(row, as_messages(row.columns[column], "assistant"), encoder, limit)
        texts = cut(whole, limit)
        if texts:
            examples.append(Demonstration(cluster, texts, row.origin, index))
            if texts != whole:
                truncated += 1
    if not examples:
        raise UsageError(f"No row of {name} has a token of its answer within max_length ({limit}). Raise it.")
    if dropped := len(rows) - len(examples):
        log.warning(
            f"{name}: {dropped} of {len(rows)} rows were dropped: no token of an answer is in max_length ({limit})."
        )
    warn_of_bare_joints([(row, row.columns[column]) for row in rows[:100]], encoder, name)
    if truncated:
        log.warning(f"{name}: {truncated} of {len(rows)} rows lost the end of their answer to max_length ({limit}).")
    return examples


def cut(texts: list[TokenSequence], limit: int | None) -> list[TokenSequence]:
    """The first `limit` tokens of each sequence that has an action among them."""
    return [TokenSequence(text.tokens[:limit], text.is_action[:limit]) for text in texts if any(text.is_action[:limit])]


def warn_of_bare_joints(answered: Sequence[tuple[Prompt, Observation]], encoder: PromptEncoder, name: str) -> None:
    joints = (
        row.content[-1] + answer[:1]
        for row, answer in answered
        if isinstance(row.content, str) and isinstance(answer, str)
    )
    if not encoder.chat and 2 * sum(not any(map(str.isspace, joint)) for joint in joints) > len(answered):
        log.warning(f"{name}: nothing parts an answer from its prompt. A template in prompt_column can add a newline.")


def encode_row(
    row: Prompt, answer: list[Message], encoder: PromptEncoder, limit: int | None, is_rated: bool = False
) -> list[TokenSequence]:
    """If the answer `is_rated`, it alone is in the loss, even if it is empty. Otherwise earlier answers are too."""
    conversation = encoder.conversation(row, answer) if encoder.chat else None
    messages = conversation.messages if conversation else [*as_messages(row.content), *answer]
    if is_rated:
        trained = {index for index in answer_indices(messages) if index >= len(messages) - len(answer)}
    else:
        trained = {index for index in answer_indices(messages) if is_trained(messages[index])}
    if not trained:
        return []
    if conversation:
        refuse_omissions(conversation, trained)
    texts: list[TokenSequence] = []
    previous_answer = ""
    for turn in turns(conversation, trained) if conversation else _plain_turns(row, messages, trained, encoder):
        context_ids, answer_ids = encoder.markup.encode_pieces(
            [turn.context, turn.answer], previous_answer if turn.continues else ""
        )
        if not turn.continues:
            if not conversation:
                context_ids = encoder.with_bos(context_ids)
            if not context_ids:
                raise UsageError(f"{row.origin}: the tokenizer finds no token in this prompt. Remove the row.")
            text = TokenSequence(array("i"), bytearray())
            texts.append(text)
        text.add(context_ids, are_actions=False)
        # A template shortens the history only at a new user message, so after this one no later answer would fit.
        is_past_the_limit = limit and len(text.tokens) >= limit and messages[turn.place - 1]["role"] == "user"
        text.add(answer_ids, are_actions=turn.place in trained)
        if is_past_the_limit:
            break
        previous_answer = turn.answer
    return texts


def _plain_turns(
    row: Prompt, messages: Sequence[Message], trained: set[int], encoder: PromptEncoder
) -> Iterator[RenderedTurn]:
    """Without a chat template an answer ends with the EOS, which no later prompt holds. So each is its own sequence."""
    encoder.refuse_structure(messages, row.origin)
    trained_only = [message if index in trained else {} for index, message in enumerate(messages)]
    encoder.refuse_structure(trained_only, row.origin, REASONING_KEYS)
    end = encoder.end_of_turn(row.content) or encoder.tokenizer.eos_token
    # The continuation of a bare text is no chat message, so a special token's name in it stands for that token.
    unescaped = set()
    if len(messages) == 2 and encoder.settings.system_prompt is None:
        unescaped = encoder.markup.markers.keys() - (() if encoder.is_rendered(row.content) else {end})
    for index in sorted(trained):
        history = list(messages[:index])
        if messages[index - 1]["role"] == "assistant":  # open a new answer, or the last would pass for a prefill
            history += as_messages("", "assistant")
        context = encoder.text(replace(row, content=history))
        answer = messages[index]["content"]
        if answer.rstrip().endswith(end):  # the data often has the EOS already
            answer = answer.rstrip().removesuffix(end)
        space = " " if context.endswith("\n\nAssistant:") and not answer[:1].isspace() else ""
        yield RenderedTurn(index, context, space + encoder.markup.escaped(answer, keep=unescaped) + end)
