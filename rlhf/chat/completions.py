"""Decodes sampled token ids to text in which the reasoning can be told from the answer."""

from collections.abc import Collection, Sequence

from rlhf.chat.markup import Markup
from rlhf.chat.messages import THINK
from rlhf.chat.renderer import REASONING_TOKEN
from rlhf.chat.syntax import ReasoningMarks, TurnSyntax

DECODE_CONTEXT = 4  # tokens decoded before a continuation. A character is at most four bytes, so four tokens
OPENING_TOKENS = 16  # how much of a prompt's end is searched for the mark that opens the reasoning


class CompletionDecoder:
    """Decodes completions without their special tokens, except those that mark reasoning.

    `shown` are marks that a connector looks for. Without any, reasoning that the template marks by special tokens other
    than `<think>` is removed from the answer, since no reward could know those marks.
    """

    def __init__(self, markup: Markup, syntax: TurnSyntax | None, shown: Collection[str] = ()) -> None:
        self._markup = markup
        self._marks = (syntax and syntax.reasoning) or ReasoningMarks(*THINK)
        # Where the template ends a turn with ordinary text, the model writes that before its EOS.
        self._closing = syntax.closing.strip() if syntax and syntax.end.stop is None else ""
        template_marks = self._special_in(self._marks.start + self._marks.end)
        connector_marks = self._special_in("".join(shown))
        self._removes_reasoning = bool(template_marks) and not connector_marks and self._marks[:2] != THINK
        visible = template_marks | connector_marks | set(filter(REASONING_TOKEN.search, markup.special))
        self._hidden_ids = {id for name, id in markup.special.items() if name not in visible}

    def _special_in(self, text: str) -> set[str]:
        return set(self._markup.pattern.findall(text)) & self._markup.special.keys()

    def text_after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that `tokens` add to that of the tokens `before` them."""
        # Decoded alone, a SentencePiece continuation loses the space that parts it from the prompt.
        context = before[-DECODE_CONTEXT:]
        head = self._decode(context)
        joined = self._decode([*context, *tokens])
        return joined[len(head) :] if joined.startswith(head) else self._decode(tokens)

    def _decode(self, ids: Sequence[int]) -> str:
        visible = [id for id in ids if id not in self._hidden_ids]
        return self._markup.tokenizer.decode(visible, clean_up_tokenization_spaces=False)

    def completion(self, text: str, prompt: Sequence[int], prefill: str = "") -> str:
        """The part of a turn's `text` that rewards get. `prefill` is the start of the answer, if the prompt has one."""
        start, end, is_channel = self._marks
        if self._closing and text.rstrip().endswith(self._closing):
            text = text.rstrip().removesuffix(self._closing)
        if end not in text and self._opens_reasoning(prompt, prefill):
            text = start + text  # otherwise reasoning that never ends would pass for an answer
        if not self._removes_reasoning:
            return text
        _, has_ended, answer = text.rpartition(end)
        if is_channel and not has_ended and self._special_in(text):
            return ""  # the model wrote in other channels, and never opened the answer's
        answer = answer.partition(start)[0]
        return answer.lstrip() if has_ended else answer

    def _opens_reasoning(self, prompt: Sequence[int], prefill: str) -> bool:
        """Whether the prompt ends inside an open reasoning block."""
        start, end, _ = self._marks
        ending = self._markup.tokenizer.decode(list(prompt[-OPENING_TOKENS:]), clean_up_tokenization_spaces=False)
        return ending.rstrip().endswith(start) or start in prefill.rpartition(end)[2]
