"""The rest of a row, once its prompt is found → an answer to imitate, a pair of answers, or an answer with a thumb."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
        ends_with_answer = isinstance(content, list) and content[-1]["role"] == "assistant" and not is_implicit
        name = None if ends_with_answer and not self.answer_column else self._answer_name(row, ("chosen",))
        answer: Any = row[name] if name else _self_instruct(row)
        if name == _key(row, "chosen") and name:
            content, answer = _side(content, row, name, is_implicit)
        elif answer is not None:
            content, answer = _prompt(content), _read(row, name, _text_or_messages) if name else answer
        elif name:
            raise Dropped("they have no answer")
        elif isinstance(content, list) and any(message["role"] == "assistant" for message in content[1:]):
            end = max(place for place, message in enumerate(content, 1) if message["role"] == "assistant")
            prompt = _prompt(content[:end])
            content, answer = prompt, content[len(prompt) : end]
        else:
            raise _lacks("answer", row, "Name it 'completion', or set answer_column.")
        if not _text(answer).strip() and not (isinstance(answer, list) and answer[-1].get("tool_calls")):
            raise Dropped("they have no answer")
        return content, {self.answer: answer}

    def preference(self, content: Observation, row: Row, is_implicit: bool) -> Split:
        if not self.label_column and (_key(row, "chosen") or _key(row, "winner")):
            return _pair(content, row, is_implicit)
        label = _one_of(row, LABELS, self.label_column, "label_column")
        if label is None:
            raise _lacks("preference", row, "Give 'chosen' and 'rejected', or an answer and its 'label'.")
        if (word := _word(row[label])) is None:
            raise Dropped("they have no thumb")
        if word not in UP + DOWN:
            raise BadContent(f", field '{label}'", f"{row[label]!r:.40} is no thumb. Use 1 and 0, or up and down.")
        prompt, answer = without_answer(content) if isinstance(content, list) else (content, None)
        if answer is None or self.answer_column:
            if (name := self._answer_name(row)) is None:
                raise _lacks("answer", row, "Name it 'completion', or set answer_column.")
            answer = _text(_read(row, name, _text_or_messages))
        return prompt, {self.answer: answer, self.label: word in UP}

    def _answer_name(self, row: Row, *more: Sequence[str]) -> str | None:
        return _one_of(row, (*ANSWERS, *more), self.answer_column, "answer_column")


def _pair(content: Observation, row: Row, is_implicit: bool) -> Split:
    names, is_tie = ["chosen", "rejected"], _is_tie(row)
    if not _key(row, "chosen") and (column := _key(row, "winner")):
        if (word := _word(row[column])) is None:
            raise Dropped("they have no winner")
        if word not in WINNERS and not (is_tie := word.startswith("tie")):
            raise BadContent(f", field '{column}'", f"{row[column]!r:.40} is no winner. Use a, b or tie.")
        names = ["response_b", "response_a"] if WINNERS.get(word) == "b" else ["response_a", "response_b"]
    if lacking := [name for name in names if not _key(row, name)]:
        raise _lacks(f"field '{lacking[0]}'", row, "Add it.")
    (prompt, chosen), (other, rejected) = (_side(content, row, _key(row, name) or name, is_implicit) for name in names)
    if prompt != other:
        raise Dropped("their conversations differ before the last answer")
    if _text(chosen) == _text(rejected):
        raise Dropped("their two answers are the same")
    margin = _read(row, name, _margin) if (name := _key(row, "margin")) else 0.0
    return prompt, {"chosen": _text(chosen), "rejected": _text(rejected), "margin": margin, "tie": is_tie}


def _side(content: Observation, row: Row, name: str, is_implicit: bool) -> tuple[Observation, Observation]:
    """One side of a pair, as its prompt and its answer. It may be the whole conversation, whatever else the row has."""
    side = _read(row, name, _text_or_messages)
    if isinstance(side, str):
        return (content, side[len(content) :]) if is_implicit else (_prompt(content), side)
    if all(message["role"] == "assistant" for message in side):
        return _prompt(content), side
    if len(prompt := _prompt(side)) == len(side):
        raise BadContent(
            f", field '{name}'", "the conversation does not end with an answer. Add it, or remove the row."
        )
    return prompt, side[len(prompt) :]


def _prompt(content: Any) -> Any:
    return without_answer(content)[0] if isinstance(content, list) else content


def _text_or_messages(value: Any) -> Observation:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    return "" if value is None else value if isinstance(value, str) and not value.strip() else content_of(value)


def _text(answer: str | list[Message]) -> str:
    return answer if isinstance(answer, str) else "\n".join(message["content"] for message in answer)


def _self_instruct(row: Row) -> str | None:
    first = instances[0] if isinstance(instances := row.get("instances"), list) and instances else None
    found = first.get("output") if isinstance(first, Mapping) else None
    return None if found is None else text_of(found, ", field 'instances'", may_be_empty=True)


def _word(value: Any) -> str | None:
    """As a spreadsheet, JSON or a form may have it. None for an empty cell."""
    if isinstance(value, float):
        value = None if math.isnan(value) else f"{value:g}"
    word = "" if value is None else str(value).lower().replace("_", " ").strip().removesuffix(".0")
    return word or None


def _is_tie(row: Row) -> bool:
    word = _word(row[name]) if (name := _key(row, "tie")) else None
    if word not in (None, "true", "1", "yes", "false", "0", "no"):
        raise BadContent(f", field '{name}'", f"{word!r:.40} does not say whether it is a tie. Use true or false.")
    return word in UP


def _margin(value: Any) -> float:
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


def _key(row: Row, name: str) -> str | None:
    return name if name in row else next((own for own in row if str(own).strip().lower() == name.lower()), None)


def _one_of(row: Row, ranks: Sequence[Sequence[str]], named: str | None, setting: str) -> str | None:
    if named and (found := _key(row, named)):
        return found
    if named:
        raise _lacks(f"field '{named}'", row, f"{suggestion(named, map(str, row))} Check {setting}.".strip())
    for rank in ranks:
        if len(present := [found for name in rank if (found := _key(row, name))]) > 1:
            raise BadContent("", f"any of {present} could be the {setting.partition('_')[0]}. Set {setting}.")
        if present:
            return present[0]
    return None


def _lacks(what: str, row: Row, fix: str) -> BadContent:
    return BadContent("", f"there is no {what} beside the prompt, only {list(row)!r:.300}. {fix}")
