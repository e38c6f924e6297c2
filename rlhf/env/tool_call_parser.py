"""This parses the tool calls in a turn. It learns their syntax from how the chat template writes one."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rlhf.chat.markup import common_prefix
from rlhf.chat.messages import call_message
from rlhf.chat.renderer import Renderer
from rlhf.chat.template import ANSWER, QUESTION
from rlhf.errors import UsageError, brief

NAME = r"[\w.-]+"
TAG = r"<[^<>]*>|\[[A-Z_]+\]"
PROBE = ("QZnameQZ", {"QZfirstQZ": "QZoneQZ", "QZsecondQZ": "QZtwoQZ"})


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    error: str = ""  # why it cannot be read


def malformed(why: str) -> ToolCall:
    return ToolCall("unknown", {}, f"The tool call cannot be read: {why}.")


class ToolCallParser:
    """Each reader is tried on a call that the template has written, and the first to get it right is used."""

    def __init__(self, renderer: Renderer) -> None:
        probe = renderer.template.probe
        self.tokenizer = renderer.template.tokenizer
        self._response_template = getattr(self.tokenizer, "response_template", None)
        self._any_special = "|".join(map(re.escape, renderer.markup.special)) or "(?!)"
        marks = renderer.syntax.reasoning
        self._reasoning = None if marks is None or marks.is_channel else marks
        self._prefix = probe([QUESTION], True)
        call = probe([QUESTION, call_message([PROBE])])
        self._probe_text = call[len(common_prefix(probe([QUESTION, ANSWER]), call)) :]
        head = self._probe_text.partition(PROBE[0])[0]
        self._lead = head.partition("{")[0].strip()  # what stands before each call
        tag = re.search(TAG, self._lead)
        self._opener = tag[0] if tag else self._lead
        readers: list[Callable[[str], Iterator[ToolCall]]] = [
            self._read_objects,
            self._read_names_and_objects,
            self._read_tags,
        ]
        for self._read in readers:
            with suppress(ValueError, IndexError):
                if self._by_learned_syntax(self._probe_text)[1] == [ToolCall(*PROBE)]:
                    break
        else:
            if not self._response_template:
                raise UsageError(
                    f"Cannot read tool calls as this chat template writes them ({self._probe_text!r:.120}). "
                    "Give a tokenizer with a response_template, which tells transformers how to."
                )

    def parse(self, turn: str) -> tuple[str, list[ToolCall]]:
        """`turn` has its special tokens. Returns the text beside the calls, and the calls."""
        content, calls = self._by_transformers(turn) if self._response_template else self._by_learned_syntax(turn)
        return re.sub(self._any_special, "", content).strip(), calls

    def _by_transformers(self, turn: str) -> tuple[str, list[ToolCall]]:
        try:
            message = self.tokenizer.parse_response(turn, prefix=self._prefix)
        except Exception as error:
            return turn, [malformed(brief(error))]
        calls = [_to_call(call.get("function", call)) for call in message.get("tool_calls") or []]
        if not calls and self._opener and self._opener in self._split_reasoning(turn)[1]:
            calls = [malformed("it is not whole")]
        return message.get("content") or "", calls

    def _by_learned_syntax(self, turn: str) -> tuple[str, list[ToolCall]]:
        reasoning, rest = self._split_reasoning(turn)
        if self._opener:
            start = rest.find(self._opener)
        else:  # as in Llama 3, where the whole turn is the call
            bare = re.match(rf'(?:\s|{self._any_special})*(?=\{{\s*"(?:type|name)"\s*:)', rest)
            start = bare.end() if bare and '"name"' in rest else -1
        # A call inside unfinished reasoning is not made.
        if start < 0 or (self._reasoning and self._reasoning.start in rest[:start]):
            return turn, []
        return reasoning + rest[:start], list(self._read(rest[start:]))

    def _split_reasoning(self, turn: str) -> tuple[str, str]:
        """Any reasoning, with the mark that ends it, and the rest."""
        reasoning, end, rest = turn.rpartition(self._reasoning.end) if self._reasoning else ("", "", turn)
        return reasoning + end, rest

    def _read_objects(self, text: str) -> Iterator[ToolCall]:
        """<tool_call>{"name": …, "arguments": {…}}, or a list of such objects."""
        while True:
            try:
                value, text = _json_at_start(text.removeprefix(self._opener))
                yield from map(_to_call, value if isinstance(value, list) and value else [value])
            except ValueError as error:
                yield malformed(str(error))
                text = text[1:]
            if not self._opener or self._opener not in text:
                return
            text = text[text.index(self._opener) :]

    def _read_names_and_objects(self, text: str) -> Iterator[ToolCall]:
        """[TOOL_CALLS]name[ARGS]{…}"""
        while self._opener and self._opener in text:
            text = text.partition(self._opener)[2]
            try:
                name = re.match(rf"\s*({NAME})[^{{]{{0,80}}", text)
                if not name:
                    raise ValueError("it names no tool")
                arguments, text = _json_at_start(text[name.end() :])
                yield _to_call({"name": name[1], "arguments": arguments})
            except ValueError as error:
                yield malformed(str(error))

    def _read_tags(self, text: str) -> Iterator[ToolCall]:
        """<tool_call><function=name><parameter=key>value</parameter></function>, and the like. Values stay text."""
        _, before_key, before_value, between, _, after = re.split("QZ[a-z]+QZ", self._probe_text)
        key_opens = re.findall("<[^<]*", before_key)[-1]
        value_closes, call_closes, *_ = re.findall(TAG, after)
        if not between.strip().startswith(value_closes):
            raise ValueError
        argument = rf"{_any_spacing(key_opens)}({NAME})\s*{_any_spacing(before_value)}(.*?){re.escape(value_closes)}"
        for call in text.split(self._opener)[1:]:
            name = re.match(rf"\s*{_any_spacing(self._lead.partition(self._opener)[2])}\s*({NAME})", call)
            if not name or call_closes not in re.sub(argument, "", call, flags=re.DOTALL):
                yield malformed("it names no tool, or is not closed")
                continue
            margin = "\n" if before_value.endswith("\n") else ""
            pairs = re.findall(argument, call, re.DOTALL)
            yield ToolCall(name[1], {key: value.removeprefix(margin).removesuffix(margin) for key, value in pairs})


def _any_spacing(text: str) -> str:
    return r"\s*".join(map(re.escape, text.split()))


def _json_at_start(text: str) -> tuple[Any, str]:
    """The value, and the text after it."""
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder(strict=False, parse_constant=str).raw_decode(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # or it could not be logged
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({getattr(error, 'msg', type(error).__name__)})") from None
    return value, text[end:]


def _to_call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return malformed("it names no tool")
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments, _ = _json_at_start(arguments)
    if not isinstance(arguments, dict):
        return malformed("its arguments are no object")
    return ToolCall(value["name"], arguments)
