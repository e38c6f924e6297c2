"""Infers from a template's output how it opens and ends the assistant's turn, and how it marks reasoning."""

import re
from functools import cached_property
from typing import NamedTuple

from rlhf.chat.markup import common_prefix
from rlhf.chat.messages import THINK
from rlhf.chat.template import ANSWER, ANSWERED, ASKED, CALL, CALL_RESULT, QUESTION, REASONED, THINKING_ON, Template

REASONING = {"reasoning_content": REASONED}
# Matches a prompt that was already rendered with a common template, even that of another model.
FOREIGN_PROMPT = re.compile(
    r"""\s*(<[^<>\s]+>\s*)?(
        (<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)(system|user)\b.*(<\|im_end\|>|<\|eot_id\|>|<end_of_turn>)
        | <\|(system|user)\|>.*<\|assistant\|>
        | \[INST\].*\[/INST\]
    )""",
    re.DOTALL | re.VERBOSE,
)


class ReasoningMarks(NamedTuple):
    """The texts that a template writes around reasoning."""

    start: str
    end: str  # all that stands between the reasoning and the answer, or else what opens the answer's channel
    is_channel: bool = False  # every answer has `end` before it, with or without reasoning


class TurnEnd(NamedTuple):
    """How a template ends the assistant's turn."""

    stop: str | None  # the marker at which sampling stops, if the template has one
    trailing: str  # what the template writes after a last turn, and the assistant does not
    missing: str = ""  # what the assistant writes, and the template only when another turn follows


class TurnSyntax:
    """The syntax of the assistant's turn in one template, found by rendering probe conversations."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.markup = template.markup
        self._generation_prompt = _after(ASKED, template.probe([QUESTION], True))
        # These are what the template writes between a question and its answer, and after the answer.
        self._opening, _, self.closing = _after(ASKED, template.probe([QUESTION, ANSWER])).partition(ANSWERED)

    @cached_property
    def end(self) -> TurnEnd:
        """How an answer ends. Base models often leave this marker out of their stop tokens."""
        probe = self.template.probe
        pattern = self.markup.pattern
        before_next = _after(ANSWERED, probe([QUESTION, ANSWER, QUESTION], True)).partition(ASKED)[0]
        # What follows only the last turn, such as Phi's EOS after its end of turn, is not the assistant's.
        markers = list(pattern.finditer(common_prefix(self.closing, before_next)))
        markers = markers or list(pattern.finditer(self.closing))
        if not markers:
            if self.closing.strip():  # the turn ends with ordinary text
                return TurnEnd(None, "")
            return self._opening_of_next(before_next[len(self.closing) :])
        if probe([QUESTION, ANSWER], True) == probe([QUESTION, ANSWER]):  # this template always opens another answer
            markers = markers[:1]
        within_turn = _after(REASONED, self._reasoning_probe).partition(ANSWERED)[0]
        stops = [marker[0] for marker in markers if marker[0] in self.markup.special and marker[0] not in within_turn]
        return TurnEnd(stops[0] if stops else markers[-1][0], self.closing[markers[-1].end() :])

    @cached_property
    def end_of_call(self) -> TurnEnd:
        """How a turn that calls tools ends."""
        call = self.template.probe([QUESTION, CALL])
        if not self.template.writes_calls or self.end.stop is None:
            return self.end
        if self.end.missing:
            following = self._opening_of_next(self.template.probe([QUESTION, CALL, CALL_RESULT])[len(call) :])
            return following if following.stop else self.end
        markers = self.markup.pattern.findall(call.removesuffix(self.end.trailing))
        return self.end if self.end.stop in markers[-2:] or not markers else TurnEnd(markers[-1], self.end.trailing)

    def _opening_of_next(self, text: str) -> TurnEnd:
        """The end of a turn that has no marker of its own, as in GLM: the model stops by opening the next turn."""
        marker = self.markup.pattern.search(text)
        if marker is None or text[: marker.start()].strip():
            return TurnEnd(None, "")
        return TurnEnd(marker[0], "", text[: marker.end()])

    @cached_property
    def _reasoning_probe(self) -> str:
        """What follows the question if the answer has reasoning. Some templates write it only beside a tool call."""
        turns = (self.template.probe([QUESTION, turn | REASONING], **THINKING_ON) for turn in (ANSWER, CALL))
        return next((_after(ASKED, text) for text in turns if REASONED in text), "")

    @cached_property
    def reasoning(self) -> ReasoningMarks | None:
        """The template's reasoning marks, or None if it does not support reasoning."""
        if any(mark in self.template.source for mark in THINK):
            return ReasoningMarks(*THINK)
        if not self._reasoning_probe:
            return None
        before, _, after = self._reasoning_probe.partition(REASONED)
        header = common_prefix(_after(ASKED, self.template.probe([QUESTION], True, **THINKING_ON)), before)
        markers_before = list(self.markup.pattern.finditer(before))
        start = before[len(header) :].strip()
        if not start and markers_before:
            start = before[markers_before[-1].start() :].strip()
        between, has_answer, _ = after.partition(ANSWERED)
        channel = self._opening.removeprefix(header).strip()
        if channel and between.strip().endswith(channel) and between.strip() != channel:
            return ReasoningMarks(start, channel, is_channel=True)
        end = between.strip() if has_answer else "".join(self.markup.pattern.findall(after)[:1])
        return ReasoningMarks(start, end) if start and end else None

    @cached_property
    def needs_reasoning_key(self) -> bool:
        """Whether an inline `<think>` block must move to `reasoning_content` for the template to write it correctly."""
        if not self._reasoning_probe:
            return False
        inline = ANSWER | {"content": REASONED.join(THINK) + ANSWERED}
        written = _after(ASKED, self.template.probe([QUESTION, inline], **THINKING_ON))
        return THINK[1] not in self._reasoning_probe or REASONED not in written or written.count(THINK[1]) > 1

    def is_rendered(self, text: str) -> bool:
        """Whether the text has been through a chat template already.

        Such a text begins as a conversation does and opens an answer, unlike a message that only quotes some markers.
        """
        begins = text.lstrip().startswith(self._beginnings)
        return (begins and self._header in "".join(text.split())) or bool(FOREIGN_PROMPT.match(text))

    @cached_property
    def _header(self) -> str:
        """What stands between a question and any answer, without white space."""
        header = common_prefix(self._generation_prompt, self._opening)
        if self.reasoning:
            header = header.partition(self.reasoning.start)[0]
        return "".join(header.split())

    @cached_property
    def _beginnings(self) -> tuple[str, ...]:
        """The texts that a rendered conversation can begin with."""
        bos = self.template.tokenizer.bos_token or ""
        beginnings = {bos}
        for messages in ([QUESTION], [QUESTION | {"role": "system"}, QUESTION]):
            text = self.template.probe(messages, True).partition(ASKED)[0].removeprefix(bos).lstrip()
            first = self.markup.pattern.match(text) or re.match(r"\S*", text)
            beginnings.add(first[0] if first else "")
        return tuple(filter(None, beginnings)) if self._header else ()


def _after(placeholder: str, text: str) -> str:
    return text.partition(placeholder)[2]
