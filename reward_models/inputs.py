"""Helpers that the ready-made rewards share, to read a completion and the cells of its row."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

Completion = str | Sequence[Mapping[str, Any]]  # text, or the messages from the first answer to the last

_TAGS = ("think", "thinking", "thought", "reasoning", "scratchpad", "seed:think", "mm:think", "longcat_think")
# The mark that opens reasoning, and the one that closes it, in lower case.
REASONING_MARKS = {f"<{tag}>": f"</{tag}>" for tag in _TAGS} | {
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
}
_ANY_MARK = "|".join(re.escape(mark) for pair in REASONING_MARKS.items() for mark in pair)
_QUOTED_OR_MARK = re.compile(rf"([`\"'])(?:{_ANY_MARK})\1|(?P<mark>{_ANY_MARK})", re.IGNORECASE)


def whole_text(completion: Completion) -> str:
    """The last turn that the model wrote, with its reasoning."""
    if isinstance(completion, str):
        return completion
    turns = [message for message in completion if message.get("role", "assistant") == "assistant"]
    content = (turns[-1].get("content") if turns else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def answer_text(completion: Completion) -> str | None:
    """What follows the reasoning in the last turn, without <answer> tags around it. None if the reasoning never ends.

    A closing mark alone ends reasoning that the prompt opened.
    """
    text = whole_text(completion)
    start = 0
    closing_mark = None
    for match in _QUOTED_OR_MARK.finditer(text):
        mark = (match["mark"] or "").lower()
        if closing_mark is None and mark in REASONING_MARKS:
            closing_mark = REASONING_MARKS[mark]
        elif mark == closing_mark or (mark and closing_mark is None):
            closing_mark = None
            start = match.end()
    if closing_mark:
        return None
    answer = text[start:].strip() if start else text
    tagged = re.fullmatch(r"<answer>(.*)</answer>", answer.strip(), re.DOTALL)
    return tagged[1].strip() if tagged and "<answer>" not in tagged[1] else answer


def column(row: Mapping[str, Any], name: str) -> Any:
    """The cell in a column such as `final_answer`, even if the header says 'Final Answer'. None if there is none."""
    if name in row:
        return row[name]
    headers = (header for header in row if re.sub(r"[\s_-]+", "_", header.lower().strip().rstrip("?: ")) == name)
    return next((row[header] for header in headers), None)


def decoded(cell: Any) -> Any:
    """Parses a list of texts or a dict that a CSV file holds as JSON or as Python prints it.

    '[1, 2]' stays text, since it may be an interval.
    """
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if isinstance(cell, str) and re.match(r"""\s*[\[{]\s*["']""", cell):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                value = read(cell.strip())
                return cell if isinstance(value, set) else value
    return cell


def accepted(cell: Any) -> list[Any]:
    """The accepted answers in a cell: none if it is empty, and several for a list or for SQuAD's dict with `text`."""
    value = decoded(cell)
    if isinstance(value, Mapping) and "text" in value:
        return accepted(value["text"])
    if isinstance(value, list | tuple):
        return [answer for item in value for answer in accepted(item)]
    if value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip():
        return []
    return [cell if isinstance(value, Mapping) else value]
