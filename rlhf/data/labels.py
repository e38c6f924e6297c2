"""The rest of a row, once its prompt is found → an answer to imitate, a pair of answers, or an answer with a thumb."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.columns import column_value, find_column
from rlhf.data.conversations import BadContent, content_of, text_of, without_answer
from rlhf.data.prompts import Dropped, Split
from rlhf.episode import Message, Observation
from rlhf.errors import suggestion

# The first rank that a row has is taken. Two of one rank would be a guess.
ANSWERS = (("completion",), ("response", "output", "answer", "target", "solution", "reply"), ("reference",))
LABELS = (("label",), ("thumbs", "thumb", "rating", "feedback", "vote", "liked", "score"))
UP = ("true", "1", "+1", "up", "thumbs up", "👍", "yes", "good", "like", "liked", "positive")
DOWN = ("false", "0", "-1", "down", "thumbs down", "👎", "no", "bad", "dislike", "disliked", "negative")
WINNERS = {"a": "a", "model a": "a", "response a": "a", "b": "b", "model b": "b", "response b": "b"}
NO_ANSWER = "they lack an answer"

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Labels:
    """Each method is a `Splitter`. What it returns reads back as itself, so a run can store it."""

    answer_column: str | None = None
    label_column: str | None = None

    @property
    def answer(self) -> str:
        return self.answer_column or ANSWERS[0][0]

    @property
    def label(self) -> str:
        return self.label_column or LABELS[0][0]

    def demonstration(self, content: Observation, row: Row, is_implicit: bool) -> Split:
        """The answer is text, or messages that keep any tool calls. Earlier answers stay in the prompt."""
        for label in filter(None, (find_column(name, row) for rank in LABELS for name in rank)):
            if _word(row[label]) in DOWN:
                raise Dropped(f"their '{label}' is a thumb down")
        prompt, answer = self._answered(content, row, is_implicit, ("chosen",))
        if not _text(answer).strip() and not (isinstance(answer, list) and answer[-1].get("tool_calls")):
            raise Dropped(NO_ANSWER)
        return prompt, {self.answer: answer}

    def preference(self, content: Observation, row: Row, is_implicit: bool) -> Split:
        of_a_pair = [key for key in (find_column("chosen", row), find_column("winner", row)) if key]
        if any(_word(row[key]) for key in of_a_pair):
            return _pair(content, row, is_implicit)
        label = _one_of(row, LABELS, self.label_column, "label_column")
        if label is None and not of_a_pair:
            raise _lacks("preference", row, "Give 'chosen' and 'rejected', or an answer and its 'label'.")
        if label is None or (word := _word(row[label])) is None:
            raise Dropped("they have no chosen answer, winner or thumb")
        if word not in UP + DOWN:
            raise BadContent(f", field '{label}'", f"{row[label]!r:.40} is no thumb. Use 1 and 0, or up and down.")
        prompt, answer = self._answered(content, row, is_implicit)
        if word in UP and not _text(answer).strip():
            raise Dropped(NO_ANSWER)
        return prompt, {self.answer: _text(answer), self.label: word in UP}

    def _answered(self, content: Any, row: Row, is_implicit: bool, *more: Sequence[str]) -> tuple[Any, Observation]:
        begun = content[len(_prompt(content)) :] if isinstance(content, list) and not is_implicit else []
        if _text(begun).strip() and not self.answer_column and (name := find_column("completion", row)):
            start, rest = _text(begun), _text(_read(row, name, _text_or_messages))
            return _prompt(content), start if rest == start else start + rest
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


def _pair(content: Observation, row: Row, is_implicit: bool) -> Split:
    names, is_tie = ["chosen", "rejected"], _is_tie(row)
    if not _word(column_value(row, "chosen")) and (column := find_column("winner", row)):
        word = _word(row[column]) or ""
        if word not in WINNERS and not (is_tie := word.startswith("tie")):
            raise BadContent(f", field '{column}'", f"{row[column]!r:.40} is no winner. Use a, b or tie.")
        names = ["response_b", "response_a"] if WINNERS.get(word) == "b" else ["response_a", "response_b"]
    if lacking := [name for name in names if not find_column(name, row)]:
        raise _lacks(f"field '{lacking[0]}'", row, "Add it.")
    (prompt, chosen), (other, rejected) = (
        _side(content, row, find_column(name, row) or name, is_implicit) for name in names
    )
    if prompt != other:
        raise Dropped("their conversations differ before the last answer")
    if _text(chosen) == _text(rejected):
        raise Dropped("their two answers are the same")
    if not _text(chosen).strip():
        raise Dropped(NO_ANSWER)
    margin = _read(row, name, _margin) if (name := find_column("margin", row)) else 0.0
    return prompt, {"chosen": _text(chosen), "rejected": _text(rejected), "margin": margin, "tie": is_tie}


def _side(content: Observation, row: Row, name: str, is_implicit: bool) -> tuple[Observation, Observation]:
    """A prompt and the answer in this field, which may hold the whole text or conversation."""
    side = _read(row, name, _text_or_messages)
    if isinstance(side, str):
        has_prompt = isinstance(content, str) and (is_implicit or _sides_begin_with(content, row, name))
        return (content, side[len(content) :]) if has_prompt else (_prompt(content), side)
    if side[0]["role"] == "assistant" == side[-1]["role"]:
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


def _text_or_messages(value: Any) -> Observation:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise Dropped(NO_ANSWER)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, Mapping) and ("role" in value or "from" in value):
        return content_of([value])
    return value if isinstance(value, str) and not value.strip() else content_of(value)


def _text(answer: str | list[Message]) -> str:
    return answer if isinstance(answer, str) else "\n".join(message["content"] for message in answer)


def _self_instruct(row: Row) -> str | None:
    first = instances[0] if isinstance(instances := column_value(row, "instances"), list) and instances else None
    found = first.get("output") if isinstance(first, Mapping) else None
    return None if found is None else text_of(found, ", field 'instances'", may_be_empty=True)


def _word(value: Any) -> str | None:
    """As a spreadsheet, JSON or a form may have it. None for an empty cell."""
    if isinstance(value, float):
        value = None if math.isnan(value) else f"{value:g}"
    word = "" if value is None else re.sub(r"_|(?<=\w)-", " ", str(value).lower()).strip().removesuffix(".0")
    return word or None


def _is_tie(row: Row) -> bool:
    word = _word(row[name]) if (name := find_column("tie", row)) else None
    if word not in (None, "true", "1", "yes", "false", "0", "no"):
        raise BadContent(f", field '{name}'", f"{word!r:.40} does not say whether it is a tie. Use true or false.")
    return word in UP


def _margin(value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d{1,2}\s*", value):  # with three digits, it may be thousands
        value = value.replace(",", ".")
    try:
        if 0 <= (margin := float((_word(value) and value) or 0)) < math.inf:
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
