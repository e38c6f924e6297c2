"""Reads the labels beside a prompt: an answer to imitate, a chosen and a rejected answer, or an answer with a thumb.

A thumb is a binary rating, up or down, as KTO uses. `is_implicit` means that the row has no prompt column, so its
prompt is the common prefix of the chosen and the rejected text.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.chat.messages import REASONING_KEYS, as_messages
from rlhf.data import marks, threads
from rlhf.data.cells import NO, YES, BadContent, is_empty, read_field, word_of
from rlhf.data.conversations import cell_content, content_of, joined_text, messages_in, text_of, without_answer
from rlhf.data.row_reader import Dropped, Split, Splitter
from rlhf.data.rows import Reading, Row, Rows, origin
from rlhf.data.shapes import CONVERSATIONS, fields_of
from rlhf.data.thumbs import DOWN, UP, thumb_columns
from rlhf.episode import Message, Observation
from rlhf.errors import UsageError, suggestion
from rlhf.utils.columns import column_value, columns_among, find_column, plain_name

# Column names in tiers, best first. The first tier that a row has is used, and two names of one tier are ambiguous.
ANSWERS = (("completion",), ("response", "output", "answer", "target", "solution", "reply"), ("reference",))
LABELS = (
    ("label",),
    ("thumbs", "thumb", "rating", "feedback", "vote", "liked", "score"),
    ("kto_tag", "user_feedback", "user_rating"),
)
LABEL_NAMES = tuple(name for tier in LABELS for name in tier)
JUDGEMENTS = ("rejected", *LABEL_NAMES)  # a row with one of these has been rated
WINNERS = {"a": "a", "model a": "a", "response a": "a", "b": "b", "model b": "b", "response b": "b"}
REASONING_COLUMNS = (*REASONING_KEYS, "reasoning_trace", "chain_of_thought", "cot", "complex_cot", "thought")
SIDES = ("chosen", "rejected", "response_a", "response_b")
NO_WEIGHT = "their weight is 0"
NO_ANSWER = "they lack an answer"


@dataclass(frozen=True)
class Labels:
    """Makes the `Splitter`s of the supervised commands.

    What they return reads back as itself, so a run can store it.
    """

    answer_column: str | None = None
    label_column: str | None = None

    @property
    def answer(self) -> str:
        return self.answer_column or ANSWERS[0][0]

    @property
    def label(self) -> str:
        return self.label_column or ("thumb" if plain_name(self.answer) == "label" else "label")

    @property
    def demonstration(self) -> Splitter:
        return Splitter(self._demonstration, self._approved_rows, self._named_columns)

    @property
    def preference(self) -> Splitter:
        return Splitter(self._preference, self._rated_rows, self._named_columns)

    def answers_in(self, columns: Mapping[str, Any]) -> list[Observation]:
        """Of a row that `preference` has split: the chosen and the rejected answer, or the one with a thumb."""
        names = [self.answer] if columns.get("chosen") is None else ["chosen", "rejected"]
        return [columns[name] for name in names]

    @property
    def _named_columns(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.answer_column, self.label_column)))

    def _label_tiers(self, prompt_column: str | None = None) -> list[list[str]]:
        """A column that the user has named as the answer, or as a part of the prompt, holds no thumbs."""
        taken = set(map(plain_name, (self.answer, prompt_column or "", *fields_of(prompt_column or ""))))
        return [[name for name in tier if name not in taken] for tier in LABELS]

    def _approved_rows(
        self, rows: Rows, layout: threads.MessageColumns | None, column: str | None, reading: Reading
    ) -> Rows:
        """Drops the rows that have a thumb down or, if other rows are rated, no thumb up."""
        names = tuple(name for tier in self._label_tiers(column) for name in tier)
        numbered = list(rows.numbered)
        rows = rows._replace(numbered=numbered)  # they are read twice
        rated, doubtful = thumb_columns([row for _, row in numbered], names)
        if doubtful:
            where = origin(rows.origin_format, numbered[0][0])
            raise UsageError(
                f"{where}, field '{doubtful[0]}': this column may hold thumbs, or else "
                "classes or comments. To train only on the rows with a thumb up, call it 'thumbs'. To train on every "
                "row, call it something else, such as 'note'. If it is what to teach, set answer_column to it."
            )

        def reason_to_drop(row: Any) -> str | None:
            if not isinstance(row, dict | Mapping):
                return None
            for key in columns_among(names, tuple(row)):
                if word_of(row[key]) in DOWN:
                    return f"their '{key}' is a thumb down"
            lacks_thumb_up = rated and not any(word_of(row.get(key)) in UP for key in rated)
            if lacks_thumb_up and is_empty(column_value(row, "chosen")):
                return f"their '{rated[0]}' has no thumb up, while other rows are rated"
            return NO_WEIGHT if self._has_no_weight(row) else None

        def approved(numbered: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
            for number, row in numbered:
                if reason := reason_to_drop(row):
                    reading.dropped[reason] += 1
                else:
                    yield number, row

        if layout and not self.answer_column:
            make_rows = partial(threads.demonstration_rows, is_approved=lambda row: reason_to_drop(row) is None)
            rows = threads.as_conversations(rows, layout, column, reading, make_rows)
        return rows._replace(numbered=approved(rows.numbered))

    def _has_no_weight(self, row: Row) -> bool:
        """Whether the whole row has `weight: 0`.

        The other names in `marks` have too many meanings as a table's column.
        """
        return (
            "weight" in row and word_of(row["weight"]) == "0" and "weight" not in map(plain_name, self._named_columns)
        )

    def _rated_rows(
        self, rows: Rows, layout: threads.MessageColumns | None, column: str | None, reading: Reading
    ) -> Rows:
        """If each row is one message, joins the rows into preference pairs and rated answers."""
        if layout is None or self.answer_column:
            return rows
        names = [self.label_column] if self.label_column else LABEL_NAMES
        make_rows = partial(
            threads.preference_rows, is_rated=lambda row: any(word_of(column_value(row, n)) for n in names)
        )
        return threads.as_conversations(rows, layout, column, reading, make_rows)

    def _demonstration(self, content: Observation, row: Row, is_implicit: bool) -> Split:
        """Splits off the answer, as text or as messages that keep any tool calls.

        Earlier answers stay in the prompt.
        """
        prompt, answer = self._prompt_and_answer(content, row, is_implicit, ("chosen",))
        if not _has_content(answer):
            raise Dropped(NO_ANSWER)
        if not self.answer_column:  # a column that the user names is the whole answer
            answer = _with_reasoning(answer, row)
        earlier = prompt if isinstance(prompt, list) else []
        later = answer if isinstance(answer, list) else []
        messages = marks.weighted(earlier + later, row)
        return messages[: len(earlier)] or prompt, {self.answer: messages[len(earlier) :] or answer}

    def _preference(self, content: Observation, row: Row, is_implicit: bool) -> Split:
        """Splits off a pair of answers, or else one answer and its thumb."""
        if self._has_no_weight(row):
            raise Dropped(NO_WEIGHT)
        pair_columns = [key for key in (find_column("chosen", row), find_column("winner", row)) if key]
        if any(word_of(row[key]) for key in pair_columns):
            return _pair(content, row, is_implicit)
        label = _pick_column(row, self._label_tiers(), self.label_column, "label_column")
        if label is None and not pair_columns:
            raise _missing("preference", row, "Give 'chosen' and 'rejected', or an answer and its 'label'.")
        if label is None or (word := word_of(row[label])) is None:
            raise Dropped("they have no chosen answer, winner or thumb")
        if word not in UP + DOWN:
            raise BadContent(f", field '{label}'", f"{row[label]!r:.40} is no thumb. Use 1 and 0, or up and down.")
        prompt, answer = self._prompt_and_answer(content, row, is_implicit)
        if word in UP and not _has_content(answer):
            raise Dropped(NO_ANSWER)
        return prompt, {self.answer: _text_if_plain(answer), self.label: word in UP}

    def _prompt_and_answer(
        self, content: Any, row: Row, is_implicit: bool, *extra_tiers: Sequence[str]
    ) -> tuple[Any, Observation]:
        """Finds the answer: in a column, which may continue a prefill, or else at the end of the conversation."""
        prefill = content[len(_prompt_of(content)) :] if isinstance(content, list) and not is_implicit else []
        has_prefill = joined_text(prefill).strip()
        if has_prefill and not self.answer_column and (name := find_column("completion", row)):
            return _prompt_of(content), _after_prefill(joined_text(prefill), _answer_in(row, name))
        is_answered = has_prefill or any(message.get("tool_calls") for message in prefill)
        if self.answer_column or not is_answered:
            tiers = (*ANSWERS, *extra_tiers, ("messages", "conversations"))
            if name := _pick_column(row, tiers, self.answer_column, "answer_column"):
                return _split_field(content, row, name, is_implicit)
        output = _self_instruct_output(row)
        if output is not None:
            return content, output
        if isinstance(content, list) and any(message["role"] == "assistant" for message in content[1:]):
            return _split_last_answer(content)
        raise _missing("answer", row, "Name it 'completion', or set answer_column.")


def _after_prefill(prefill: str, completion: Observation) -> Observation:
    """Joins a prefill and its completion. A completion that only repeats the prefill is the whole answer."""
    completion = _text_if_plain(completion)
    if joined_text(completion) == prefill:
        return completion
    if isinstance(completion, str):
        return prefill + completion
    first, *rest = completion
    return [first | {"content": prefill + first["content"]}, *rest]


def _with_reasoning(answer: Observation, row: Row) -> Observation:
    """Adds a column of reasoning to the answer.

    Beside a pair or a rating, such a column holds a judge's reasons instead. A single word, such as "on" or
    "multi-hop", is a tag.
    """
    names = columns_among(REASONING_COLUMNS, tuple(row))
    if not names:
        return answer
    if not all(is_empty(row[name]) for name in columns_among(JUDGEMENTS, tuple(row))):
        return answer
    texts = (row[name] for name in names if isinstance(row[name], str))
    reasoning = next((text for text in texts if not re.fullmatch(r"[A-Za-z_/-]*", text.strip())), None)
    if reasoning is None or reasoning.strip() in joined_text(answer):
        return answer
    first, *rest = as_messages(answer, "assistant")
    return answer if any(map(first.get, REASONING_KEYS)) else [first | {"reasoning_content": text_of(reasoning)}, *rest]


def _pair(content: Observation, row: Row, is_implicit: bool) -> Split:
    """Reads `chosen` and `rejected`, or two responses and their `winner`."""
    names = ["chosen", "rejected"]
    is_tie = _is_tie(row)
    column = None if word_of(column_value(row, "chosen")) else find_column("winner", row)
    if column:
        word = word_of(row[column]) or ""
        if word.startswith("tie"):
            is_tie = True
        elif word not in WINNERS:
            raise BadContent(f", field '{column}'", f"{row[column]!r:.40} is no winner. Use a, b or tie.")
        names = ["response_b", "response_a"] if WINNERS.get(word) == "b" else ["response_a", "response_b"]
    columns = [_required_column(row, name) for name in names]
    prompt, chosen = _split_field(content, row, columns[0], is_implicit)
    other_prompt, rejected = _split_field(content, row, columns[1], is_implicit)
    if prompt != other_prompt:
        prompt, chosen = _move_tool_use_to_answer(prompt, chosen)
        other_prompt, rejected = _move_tool_use_to_answer(other_prompt, rejected)
    if prompt != other_prompt:
        raise Dropped("their conversations differ before the last answer")
    chosen = _text_if_plain(chosen)
    rejected = _text_if_plain(rejected)
    if chosen == rejected:
        raise Dropped("their two answers are the same")
    if not _has_content(chosen):
        raise Dropped(NO_ANSWER)
    column = find_column("margin", row)
    margin = read_field(column, _margin, row[column]) if column else 0.0
    return prompt, {"chosen": chosen, "rejected": rejected, "margin": margin, "tie": is_tie}


def _required_column(row: Row, name: str) -> str:
    if column := find_column(name, row):
        return column
    raise _missing(f"field '{name}'", row, "Add it.")


def _move_tool_use_to_answer(prompt: Observation, answer: Observation) -> tuple[Observation, Observation]:
    """Moves the tool calls and results that led to an answer from the end of the prompt into that answer."""
    if isinstance(prompt, str) or isinstance(answer, str):
        return prompt, answer
    start = len(prompt)
    while start > 1 and prompt[start - 1]["role"] in ("assistant", "tool"):
        start -= 1
    return prompt[:start], prompt[start:] + answer


def _split_field(content: Observation, row: Row, name: str, is_implicit: bool) -> tuple[Observation, Observation]:
    """Returns the prompt, and the answer in the field `name`. That field may repeat the prompt before its answer."""
    side = _answer_in(row, name)
    if isinstance(side, str):
        has_prompt = isinstance(content, str) and (is_implicit or _sides_begin_with(content, row, name))
        return (content, side[len(content) :]) if has_prompt else (_prompt_of(content), side)
    if side[0]["role"] == "assistant" and side[-1]["role"] in ("assistant", "tool"):
        return _prompt_of(content), side
    if not any(message["role"] == "assistant" for message in side):
        raise BadContent(f", field '{name}'", "the conversation has no answer. Add it, or remove the row.")
    return _split_last_answer(side)


def _sides_begin_with(prompt: str, row: Row, name: str) -> bool:
    """Whether `name` is a side of a pair whose two sides both begin with the prompt, exactly once.

    One answer alone may just echo its prompt. With two copies, what is left would not read back as itself.
    """
    keys = [find_column(side, row) for side in ("chosen", "rejected")]
    sides = [row[key] if key and isinstance(row[key], str) else "" for key in keys]
    once = all(side.startswith(prompt) for side in sides)
    twice = all(side.startswith(prompt * 2) for side in sides)
    return name in keys and once and not twice


def _split_last_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    end = max(number for number, message in enumerate(messages, 1) if message["role"] == "assistant")
    prompt = _prompt_of(messages[:end])
    return prompt, messages[len(prompt) : end]


def _prompt_of(content: Any) -> Any:
    return without_answer(content)[0] if isinstance(content, list) else content


def _answer_in(row: Row, name: str) -> Observation:
    """Reads the answer in a field. An answer may well be JSON, so that is messages only if they are the assistant's."""
    value = row[name]
    if isinstance(value, str) and value.strip():
        if plain_name(name) in (*CONVERSATIONS, *SIDES):
            return read_field(name, partial(cell_content, is_conversation=plain_name(name) in CONVERSATIONS), value)
        messages = messages_in(value)
        if messages and messages[0].get("role", messages[0].get("from")) in ("assistant", "gpt"):
            return read_field(name, cell_content, value)
    return read_field(name, _text_or_messages, value)


def _text_or_messages(value: Any) -> Observation:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise Dropped(NO_ANSWER)
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, Mapping) and ("role" in value or "from" in value):
        return content_of([value])
    return value if isinstance(value, str) and not value.strip() else content_of(value)


def _text_if_plain(answer: Observation) -> Observation:
    """The answer's text, unless it has tool use or reasoning, which only messages can hold."""
    has_more = isinstance(answer, list) and any(
        message["role"] == "tool" or any(map(message.get, ("tool_calls", *REASONING_KEYS))) for message in answer
    )
    return answer if has_more else joined_text(answer)


def _has_content(answer: Observation) -> bool:
    return bool(joined_text(answer).strip()) or (isinstance(answer, list) and any(m.get("tool_calls") for m in answer))


def _self_instruct_output(row: Row) -> str | None:
    instances = column_value(row, "instances")
    first = instances[0] if isinstance(instances, list) and instances else None
    output = first.get("output") if isinstance(first, Mapping) else None
    return None if output is None else text_of(output, ", field 'instances'", may_be_empty=True)


def _is_tie(row: Row) -> bool:
    name = find_column("tie", row)
    word = word_of(row[name]) if name else None
    if word not in (None, *YES, *NO):
        raise BadContent(f", field '{name}'", f"{word!r:.40} does not say whether it is a tie. Use true or false.")
    return word in YES


def _margin(value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d{1,2}\s*", value):  # with three digits, it may be thousands
        value = value.replace(",", ".")
    try:
        margin = float(value or 0) if word_of(value) else 0.0
        if 0 <= margin < math.inf:
            return margin
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadContent("", f"{value!r:.40} is no margin. Give a number of at least 0, with a point for its decimals.")


def _pick_column(row: Row, tiers: Sequence[Sequence[str]], named: str | None, setting: str) -> str | None:
    """The column that the user has `named` in `setting`, or else the row's one column of the best tier."""
    if named:
        if column := find_column(named, row):
            return column
        raise _missing(f"field '{named}'", row, f"{suggestion(named, map(str, row))} Check {setting}.".strip())
    for tier in tiers:
        present = [column for name in tier if (column := find_column(name, row))]
        if len(present) > 1:
            raise BadContent("", f"any of {present} could be the {setting.partition('_')[0]}. Set {setting}.")
        if present:
            return present[0]
    return None


def _missing(what: str, row: Row, fix: str) -> BadContent:
    return BadContent("", f"there is no {what} beside the prompt, only {list(row)!r:.300}. {fix}")
