"""How a template opens and ends the assistant's turn, and marks its reasoning. All is read off what it writes."""

import re
from functools import cached_property
from typing import NamedTuple

from rlhf.chat.markup import shared_start
from rlhf.chat.messages import THINK
from rlhf.chat.template import ANSWER, ANSWERED, ASKED, CALL, CALL_RESULT, QUESTION, REASONED, THINKING_ON, Template

REASONING = {"reasoning_content": REASONED}
# A prompt that went through one of the commonest templates, whichever model it is now given to.
FOREIGN_PROMPT = re.compile(
    r"""\s*(<[^<>\s]+>\s*)?(
        (<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)(system|user)\b.*(<\|im_end\|>|<\|eot_id\|>|<end_of_turn>)
        | <\|(system|user)\|>.*<\|assistant\|>
        | \[INST\].*\[/INST\]
    )""",
    re.DOTALL | re.VERBOSE,
)


class ReasoningMarks(NamedTuple):
    start: str
    end: str  # all that stands between the reasoning and the answer, or else what opens the answer's channel
    is_channel: bool = False  # every answer has `end` before it, with or without reasoning


class TurnEnd(NamedTuple):
    stop: str | None  # the marker at which sampling stops, if the template has one
    trailing: str  # what the template writes after a last turn, and the assistant does not
    missing: str = ""  # what the assistant writes, and the template only when another turn follows


class TurnSyntax:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.markup = template.markup
        self._generation_prompt = _after(ASKED, template.probe([QUESTION], True))
        self._opening, _, self.closing = _after(ASKED, template.probe([QUESTION, ANSWER])).partition(ANSWERED)

    @cached_property
    def end(self) -> TurnEnd:
        """Of an answer. Base models often leave its marker out of their stop tokens."""
        probe, pattern = self.template.probe, self.markup.pattern
        before_next = _after(ANSWERED, probe([QUESTION, ANSWER, QUESTION], True)).partition(ASKED)[0]
        # What follows only the last turn, such as Phi's EOS after its end of turn, is not the assistant's.
        found = list(pattern.finditer(shared_start(self.closing, before_next)))
        found = found or list(pattern.finditer(self.closing))
        if not found:
            return (
                TurnEnd(None, "") if self.closing.strip() else self._opening_of_next(before_next[len(self.closing) :])
            )
        if probe([QUESTION, ANSWER], True) == probe([QUESTION, ANSWER]):  # it may always open another answer
            found = found[:1]
        within_turn = _after(REASONED, self._reasoned).partition(ANSWERED)[0]
        stops = [marker[0] for marker in found if marker[0] in self.markup.special and marker[0] not in within_turn]
        return TurnEnd(stops[0] if stops else found[-1][0], self.closing[found[-1].end() :])

    @cached_property
    def end_of_call(self) -> TurnEnd:
        """Of a turn that calls tools."""
        call = self.template.probe([QUESTION, CALL])
        if not self.template.writes_calls or self.end.stop is None:
            return self.end
        if self.end.missing:
            following = self._opening_of_next(self.template.probe([QUESTION, CALL, CALL_RESULT])[len(call) :])
            return following if following.stop else self.end
        markers = self.markup.pattern.findall(call.removesuffix(self.end.trailing))
        return self.end if self.end.stop in markers[-2:] or not markers else TurnEnd(markers[-1], self.end.trailing)

    def _opening_of_next(self, text: str) -> TurnEnd:
        """As in GLM, a turn may have no end of its own. The model then stops by opening the next."""
        found = self.markup.pattern.search(text)
        if found is None or text[: found.start()].strip():
            return TurnEnd(None, "")
        return TurnEnd(found[0], "", text[: found.end()])

    @cached_property
    def _reasoned(self) -> str:
        """What follows the question, if the answer has reasoning. Some write that only beside a tool call."""
        turns = (self.template.probe([QUESTION, turn | REASONING], **THINKING_ON) for turn in (ANSWER, CALL))
        return next((_after(ASKED, text) for text in turns if REASONED in text), "")

    @cached_property
    def reasoning(self) -> ReasoningMarks | None:
        """None for a template that knows nothing of reasoning."""
        if any(mark in self.template.source for mark in THINK):
            return ReasoningMarks(*THINK)
        if not self._reasoned:
            return None
        before, _, after = self._reasoned.partition(REASONED)
        header = shared_start(_after(ASKED, self.template.probe([QUESTION], True, **THINKING_ON)), before)
        markers_before = list(self.markup.pattern.finditer(before))
        start = before[len(header) :].strip() or (
            before[markers_before[-1].start() :].strip() if markers_before else ""
        )
        between, has_answer, _ = after.partition(ANSWERED)
        channel = self._opening.removeprefix(header).strip()
        if channel and between.strip().endswith(channel) and between.strip() != channel:
            return ReasoningMarks(start, channel, is_channel=True)
        end = between.strip() if has_answer else "".join(self.markup.pattern.findall(after)[:1])
        return ReasoningMarks(start, end) if start and end else None

    @cached_property
    def wants_reasoning_apart(self) -> bool:
        """Whether reasoning at the beginning of a content must move to its own key, to be written once and rightly."""
        if not self._reasoned:
            return False
        inline = ANSWER | {"content": REASONED.join(THINK) + ANSWERED}
        written = _after(ASKED, self.template.probe([QUESTION, inline], **THINKING_ON))
        return THINK[1] not in self._reasoned or REASONED not in written or written.count(THINK[1]) > 1

    def is_rendered(self, text: str) -> bool:
        """Whether it begins as a conversation does and opens an answer, unlike a message that quotes some markers."""
        begins = text.lstrip().startswith(self._beginnings)
        return (begins and self._header in "".join(text.split())) or bool(FOREIGN_PROMPT.match(text))

    @cached_property
    def _header(self) -> str:
        """What stands between a question and any answer, without white space."""
        header = shared_start(self._generation_prompt, self._opening)
        if self.reasoning:
            header = header.partition(self.reasoning.start)[0]
        return "".join(header.split())

    @cached_property
    def _beginnings(self) -> tuple[str, ...]:
        bos = self.template.tokenizer.bos_token or ""
        beginnings = {bos}
        for messages in ([QUESTION], [QUESTION | {"role": "system"}, QUESTION]):
            text = self.template.probe(messages, True).partition(ASKED)[0].removeprefix(bos).lstrip()
            first = self.markup.pattern.match(text) or re.match(r"\S*", text)
            beginnings.add(first[0] if first else "")
        return tuple(filter(None, beginnings)) if self._header else ()


def _after(stand_in: str, text: str) -> str:
    return text.partition(stand_in)[2]
