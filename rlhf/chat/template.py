"""A tokenizer's chat template, and the form in which it wants its messages. That is found out by trying."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import Environment, nodes

from rlhf.chat.markup import Markup
from rlhf.chat.messages import REASONING_KEYS, call_message, result_message, with_arguments
from rlhf.episode import Message

# Stand-ins for the parts of a conversation, by which to find them in what the template writes.
ASKED, ANSWERED, REASONED, ARGUMENT, RESULT = (f"QZ{part}QZ" for part in ("ask", "say", "why", "argue", "get"))
QUESTION: Message = {"role": "user", "content": ASKED}
ANSWER: Message = {"role": "assistant", "content": ANSWERED}
CALL = call_message([("a", {"a": ARGUMENT})])
CALL_RESULT = result_message(0, "a", RESULT)
THINKING_ON = {"enable_thinking": True, "thinking": True}  # some templates write reasoning only then


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.options = options
        named = tokenizer.chat_template
        self.source: str = "\n".join(named.values()) if isinstance(named, dict) else named
        self._wants_parts = self._wants_arguments_as_text = self._lacks_developer = False
        # Templates of multimodal models read a content as a list of parts.
        self._wants_parts = ASKED not in self.probe([QUESTION], True)
        self._wants_parts &= ASKED in self.probe([QUESTION], True)
        self._wants_arguments_as_text = ARGUMENT not in self.probe([QUESTION, CALL])
        self._lacks_developer = RESULT not in self.probe([{"role": "developer", "content": RESULT}, QUESTION], True)

    def apply(self, messages: Sequence[Message], add_generation_prompt: bool, options: Mapping[str, Any]) -> str:
        """Of normalised messages. The template is a program, so this may raise anything."""
        return self.tokenizer.apply_chat_template(
            list(map(self._as_wanted, messages)), tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )

    def probe(self, messages: Sequence[Message], add_generation_prompt: bool = False, **overrides: Any) -> str:
        """Empty if the template refuses them."""
        try:
            return self.apply(messages, add_generation_prompt, {**self.options, **overrides})
        except Exception:
            return ""

    def _as_wanted(self, message: Message) -> Message:
        wanted = dict(message)
        if self._lacks_developer and message["role"] == "developer":  # OpenAI's newer name for the system
            wanted["role"] = "system"
        if self._wants_parts:
            wanted["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            wanted |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if self._wants_arguments_as_text and "tool_calls" in message:
            wanted["tool_calls"] = [
                with_arguments(call, json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in message["tool_calls"]
            ]
        return wanted

    @cached_property
    def writes_calls(self) -> bool:
        return ARGUMENT in self.probe([QUESTION, CALL])

    @cached_property
    def variables(self) -> set[str]:
        """The names that it reads. One that it sets too, as `{% set x = x | default(…) %}` does, may be an option."""
        source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", self.source)  # transformers' own tag
        parsed = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        return {name.name for name in parsed.find_all(nodes.Name) if name.ctx == "load"}

    @cached_property
    def markup(self) -> Markup:
        """A template may put a marker together from a role's name, so what it writes counts too."""
        system = {"role": "system", "content": ASKED}
        samples = ([QUESTION, ANSWER, QUESTION], [system, QUESTION], [QUESTION, CALL, CALL_RESULT])
        return Markup(self.tokenizer, self.source + "".join(self.probe(sample, True) for sample in samples))
