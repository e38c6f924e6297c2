"""The rest of a row, once its prompt is found → an answer to imitate, a pair of answers, or an answer with a thumb."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.data import marks, threads
from rlhf.data.cells import BadContent, is_empty, word_of
from rlhf.data.conversations import REASONING, cell_content, content_of, messages_in, text_of, without_answer
from rlhf.data.row_reader import Dropped, Split, Splitter
from rlhf.data.rows import Reading, Rows, origin
from rlhf.data.shapes import CONVERSATIONS, fields_of
from rlhf.data.thumbs import DOWN, UP, thumb_columns
from rlhf.episode import Message, Observation
from rlhf.errors import UsageError, suggestion
from rlhf.utils.columns import column_value, columns_among, find_column, plain_name

# The first rank that a row has is taken. Two of one rank would be a guess.
ANSWERS = (("completion",), ("response", "output", "answer", "target", "solution", "reply"), ("reference",))
LABELS = (
    ("label",),
    ("thumbs", "thumb", "rating", "feedback", "vote", "liked", "score"),
    ("kto_tag", "user_feedback", "user_rating"),
)
JUDGEMENTS = ("rejected", *(name for rank in LABELS for name in rank))
WINNERS = {"a": "a", "model a": "a", "response a": "a", "b": "b", "model b": "b", "response b": "b"}
REASONING_COLUMNS = (*REASONING, "reasoning_trace", "chain_of_thought", "cot", "complex_cot", "thought")
SIDES = ("chosen", "rejected", "response_a", "response_b")
NO_WEIGHT = "their weight is 0"
NO_ANSWER = "they lack an answer"

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Labels:
    """What each of its `Splitter`s returns reads back as itself, so a run can store it."""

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
        return Splitter(self._demonstration, self._approved_rows, self._named)

    @property
    def preference(self) -> Splitter:
        return Splitter(self._preference, self._rated_rows, self._named)

    @property
    def _named(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.answer_column, self.label_column)))

    def _label_ranks(self, prompt_column: str | None = None) -> list[list[str]]:
        """A column that the user has named as the answer, or as a part of the prompt, holds no thumbs."""
        taken = set(map(plain_name, (self.answer, prompt_column or "", *fields_of(prompt_column or ""))))
        return [[name for name in rank if name not in taken] for rank in LABELS]

    def _approved_rows(self, rows: Rows, layout: threads.Layout | None, column: str | None, reading: Reading) -> Rows:
        """Without those that have a thumb down or, where others have thumbs, none up."""
        names = tuple(name for rank in self._label_ranks(column) for name in rank)
        numbered = list(rows.numbered)
        rows = rows._replace(numbered=numbered)
        rated, doubtful = thumb_columns([row for _, row in numbered], names)
        if doubtful:
            raise UsageError(
                f"{origin(rows.place, numbered[0][0])}, field '{doubtful[0]}': this column may hold thumbs, or else "
                "classes or comments. To train only on the rows with a thumb up, call it 'thumbs'. To train on every "
                "row, call it something else, such as 'note'. If it is what to teach, set answer_column to it."
            )

        def objection(row: Any) -> str | None:
            if not isinstance(row, dict | Mapping):
                return None
            for key in columns_among(names, tuple(row)):
                if word_of(row[key]) in DOWN:
                    return f"their '{key}' is a thumb down"
            if (
                rated
                and not any(word_of(row.get(key)) in UP for key in rated)
                and is_empty(column_value(row, "chosen"))
            ):
                return f"their '{rated[0]}' has no thumb up, while other rows are rated"
            return NO_WEIGHT if self._has_no_weight(row) else None

        def approved(numbered: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
            for number, row in numbered:
                if cause := objection(row):
                    reading.dropped[cause] += 1
                else:
                    yield number, row

        if layout and not self.answer_column:
            make = partial(threads.demonstration_rows, is_approved=lambda row: objection(row) is None)
            rows = threads.as_conversations(rows, layout, column, reading, make)
        return rows._replace(numbered=approved(rows.numbered))

    def _has_no_weight(self, row: Row) -> bool:
        """A whole row may have a weight, as a message may. Other marks' names would mean too much else in a table."""
        return "weight" in row and word_of(row["weight"]) == "0" and "weight" not in map(plain_name, self._named)

    def _rated_rows(self, rows: Rows, layout: threads.Layout | None, column: str | None, reading: Reading) -> Rows:
        if layout is None or self.answer_column:
            return rows
        names = [self.label_column] if self.label_column else [name for rank in LABELS for name in rank]
        make = partial(threads.preference_rows, is_rated=lambda row: any(word_of(column_value(row, n)) for n in names))
        return threads.as_conversations(rows, layout, column, reading, make)

    def _demonstration(self, content: Observation, row: Row, is_implicit: bool) -> Split:
        """The answer is text, or messages that keep any tool calls. Earlier answers stay in the prompt."""
        prompt, answer = self._answered(content, row, is_implicit, ("chosen",))
        if not _says_something(answer):
            raise Dropped(NO_ANSWER)
        if not self.answer_column:  # a column that the user names is the whole answer
            answer = _with_reasoning(answer, row)
        earlier = prompt if isinstance(prompt, list) else []
        messages = marks.weighted([*earlier, *(answer if isinstance(answer, list) else [])], row)
        return messages[: len(earlier)] or prompt, {self.answer: messages[len(earlier) :] or answer}

    def _preference(self, content: Observation, row: Row, is_implicit: bool) -> Split:
        if self._has_no_weight(row):
            raise Dropped(NO_WEIGHT)
        of_a_pair = [key for key in (find_column("chosen", row), find_column("winner", row)) if key]
        if any(word_of(row[key]) for key in of_a_pair):
            return _pair(content, row, is_implicit)
        label = _one_of(row, self._label_ranks(), self.label_column, "label_column")
        if label is None and not of_a_pair:
            raise _lacks("preference", row, "Give 'chosen' and 'rejected', or an answer and its 'label'.")
        if label is None or (word := word_of(row[label])) is None:
            raise Dropped("they have no chosen answer, winner or thumb")
        if word not in UP + DOWN:
            raise BadContent(f", field '{label}'", f"{row[label]!r:.40} is no thumb. Use 1 and 0, or up and down.")
        prompt, answer = self._answered(content, row, is_implicit)
        if word in UP and not _says_something(answer):
            raise Dropped(NO_ANSWER)
        return prompt, {self.answer: _simplest(answer), self.label: word in UP}

    def _answered(self, content: Any, row: Row, is_implicit: bool, *more: Sequence[str]) -> tuple[Any, Observation]:
        begun = content[len(_prompt(content)) :] if isinstance(content, list) and not is_implicit else []
        if _text(begun).strip() and not self.answer_column and (name := find_column("completion", row)):
            start, rest = _text(begun), _answer_in(row, name)
            if isinstance(rest, list) and not isinstance(_simplest(rest), str):
                first = rest[0] | {"content": start + rest[0]["content"]}
                return _prompt(content), rest if _text(rest) == start else [first, *rest[1:]]
            return _prompt(content), start if _text(rest) == start else start + _text(rest)
        is_answered = _text(begun).strip() or any(message.get("tool_calls") for message in begun)
        if self.answer_column or not is_answered:
            ranks = (*ANSWERS, *more, ("messages", "conversations"))
            if name := _one_of(row, ranks, self.answer_column, "answer_column"):
                return _side(content, row, name, is_implicit)
        if (output := _self_instruct(row)) is not None:
            return content, output
        if isinstance(content, list) and any(message["role"] == "assistant" for message in content[1:]):
            return _last_answer(content)
        raise _lacks("answer", row, "Name it 'completion', or set answer_column.")


def _with_reasoning(answer: Observation, row: Row) -> Observation:
    """Beside a pair or a rating, such a column holds a judge's reasons. A word such as "on" or "multi-hop" is a tag."""
    if not (names := columns_among(REASONING_COLUMNS, tuple(row))):
        return answer
    if not all(is_empty(row[name]) for name in columns_among(JUDGEMENTS, tuple(row))):
        return answer
    texts = (row[name] for name in names if isinstance(row[name], str))
    reasoning = next((text for text in texts if not re.fullmatch(r"[A-Za-z_/-]*", text.strip())), None)
    if reasoning is None or reasoning.strip() in _text(answer):
        return answer
    first, *rest = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
    return answer if any(map(first.get, REASONING)) else [first | {"reasoning_content": text_of(reasoning)}, *rest]


def _pair(content: Observation, row: Row, is_implicit: bool) -> Split:
    names, is_tie = ["chosen", "rejected"], _is_tie(row)
    if not word_of(column_value(row, "chosen")) and (column := find_column("winner", row)):
        word = word_of(row[column]) or ""
        if word not in WINNERS and not (is_tie := word.startswith("tie")):
            raise BadContent(f", field '{column}'", f"{row[column]!r:.40} is no winner. Use a, b or tie.")
        names = ["response_b", "response_a"] if WINNERS.get(word) == "b" else ["response_a", "response_b"]
    if lacking := [name for name in names if not find_column(name, row)]:
        raise _lacks(f"field '{lacking[0]}'", row, "Add it.")
    (prompt, chosen), (other, rejected) = (
        _side(content, row, find_column(name, row) or name, is_implicit) for name in names
    )
    if prompt != other:
        (prompt, chosen), (other, rejected) = _from_the_question(prompt, chosen), _from_the_question(other, rejected)
    if prompt != other:
        raise Dropped("their conversations differ before the last answer")
    chosen, rejected = _simplest(chosen), _simplest(rejected)
    if chosen == rejected:
        raise Dropped("their two answers are the same")
    if not _says_something(chosen):
        raise Dropped(NO_ANSWER)
    margin = _read(row, name, _margin) if (name := find_column("margin", row)) else 0.0
    return prompt, {"chosen": chosen, "rejected": rejected, "margin": margin, "tie": is_tie}


def _from_the_question(prompt: Observation, answer: Observation) -> tuple[Observation, Observation]:
    """The tool calls and results that led to an answer, as a part of it."""
    if isinstance(prompt, str) or isinstance(answer, str):
        return prompt, answer
    start = len(prompt)
    while start > 1 and prompt[start - 1]["role"] in ("assistant", "tool"):
        start -= 1
    return prompt[:start], prompt[start:] + answer


def _side(content: Observation, row: Row, name: str, is_implicit: bool) -> tuple[Observation, Observation]:
    """A prompt and the answer in this field, which may hold the whole text or conversation."""
    side = _answer_in(row, name)
    if isinstance(side, str):
        has_prompt = isinstance(content, str) and (is_implicit or _sides_begin_with(content, row, name))
        return (content, side[len(content) :]) if has_prompt else (_prompt(content), side)
    if side[0]["role"] == "assistant" and side[-1]["role"] in ("assistant", "tool"):
        return _prompt(content), side
    if not any(message["role"] == "assistant" for message in side):
        raise BadContent(f", field '{name}'", "the conversation has no answer. Add it, or remove the row.")
    return _last_answer(side)


def _sides_begin_with(prompt: str, row: Row, name: str) -> bool:
    """Both, since one answer may echo its prompt. And only once, so that what is left reads back as itself."""
    keys = [find_column(side, row) for side in ("chosen", "rejected")]
    sides = [row[key] if key and isinstance(row[key], str) else "" for key in keys]
    once, twice = (all(side.startswith(prompt * count) for side in sides) for count in (1, 2))
    return name in keys and once and not twice


def _last_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    end = max(place for place, message in enumerate(messages, 1) if message["role"] == "assistant")
    prompt = _prompt(messages[:end])
    return prompt, messages[len(prompt) : end]


def _prompt(content: Any) -> Any:
    return without_answer(content)[0] if isinstance(content, list) else content


def _answer_in(row: Row, name: str) -> Observation:
    """An answer may well be JSON, even of a conversation. It is read as messages only if they are the assistant's."""
    if isinstance(text := row[name], str) and text.strip():
        if plain_name(name) in (*CONVERSATIONS, *SIDES):
            return _read(row, name, partial(cell_content, is_conversation=plain_name(name) in CONVERSATIONS))
        if (found := messages_in(text)) and found[0].get("role", found[0].get("from")) in ("assistant", "gpt"):
            return _read(row, name, cell_content)
    return _read(row, name, _text_or_messages)


def _text_or_messages(value: Any) -> Observation:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise Dropped(NO_ANSWER)
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, Mapping) and ("role" in value or "from" in value):
        return content_of([value])
    return value if isinstance(value, str) and not value.strip() else content_of(value)


def _text(answer: str | list[Message]) -> str:
    return answer if isinstance(answer, str) else "\n".join(message["content"] for message in answer)


def _simplest(answer: Observation) -> Observation:
    """Its text, if that is all there is to it."""
    has_more = isinstance(answer, list) and any(
        message["role"] == "tool" or any(map(message.get, ("tool_calls", *REASONING))) for message in answer
    )
    return answer if has_more else _text(answer)


def _says_something(answer: Observation) -> bool:
    return bool(_text(answer).strip()) or (isinstance(answer, list) and any(m.get("tool_calls") for m in answer))


def _self_instruct(row: Row) -> str | None:
    first = instances[0] if isinstance(instances := column_value(row, "instances"), list) and instances else None
    found = first.get("output") if isinstance(first, Mapping) else None
    return None if found is None else text_of(found, ", field 'instances'", may_be_empty=True)


def _is_tie(row: Row) -> bool:
    word = word_of(row[name]) if (name := find_column("tie", row)) else None
    if word not in (None, "true", "1", "yes", "false", "0", "no"):
        raise BadContent(f", field '{name}'", f"{word!r:.40} does not say whether it is a tie. Use true or false.")
    return word in UP


def _margin(value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d{1,2}\s*", value):  # with three digits, it may be thousands
        value = value.replace(",", ".")
    try:
        if 0 <= (margin := float((word_of(value) and value) or 0)) < math.inf:
            return margin
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadContent("", f"{value!r:.40} is no margin. Give a number of at least 0, with a point for its decimals.")


def _read(row: Row, name: str, read: Any) -> Any:
    try:
        return read(row[name])
    except BadContent as fault:
        raise BadContent(f", field '{name}'{fault.args[0]}", fault.args[1]) from None


def _one_of(row: Row, ranks: Sequence[Sequence[str]], named: str | None, setting: str) -> str | None:
    if named and (found := find_column(named, row)):
        return found
    if named:
        raise _lacks(f"field '{named}'", row, f"{suggestion(named, map(str, row))} Check {setting}.".strip())
    for rank in ranks:
        if len(present := [found for name in rank if (found := find_column(name, row))]) > 1:
            raise BadContent("", f"any of {present} could be the {setting.partition('_')[0]}. Set {setting}.")
        if present:
            return present[0]
    return None


def _lacks(what: str, row: Row, fix: str) -> BadContent:
    return BadContent("", f"there is no {what} beside the prompt, only {list(row)!r:.300}. {fix}")
