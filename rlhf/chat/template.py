"""Wraps a tokenizer's chat template, and probes it to find the form in which it needs its messages."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import Environment, nodes

from rlhf.chat.markup import Markup
from rlhf.chat.messages import REASONING_KEYS, call_message, result_message, with_arguments
from rlhf.episode import Message

# Placeholders for the parts of a probe conversation, by which to find them in the template's output.
ASKED = "QZaskQZ"
ANSWERED = "QZsayQZ"
REASONED = "QZwhyQZ"
ARGUMENT = "QZargueQZ"
RESULT = "QZgetQZ"
QUESTION: Message = {"role": "user", "content": ASKED}
ANSWER: Message = {"role": "assistant", "content": ANSWERED}
CALL = call_message([("a", {"a": ARGUMENT})])
CALL_RESULT = result_message(0, "a", RESULT)
THINKING_ON = {"enable_thinking": True, "thinking": True}  # some templates write reasoning only then


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.options = options
        templates = tokenizer.chat_template
        self.source: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._wants_parts = self._wants_arguments_as_text = self._lacks_developer = False
        # Templates of multimodal models read a content as a list of parts. The second probe runs with parts
        # if the first one failed, and so tells whether they help.
        self._wants_parts = ASKED not in self.probe([QUESTION], True)
        self._wants_parts &= ASKED in self.probe([QUESTION], True)
        self._wants_arguments_as_text = ARGUMENT not in self.probe([QUESTION, CALL])
        self._lacks_developer = RESULT not in self.probe([{"role": "developer", "content": RESULT}, QUESTION], True)

    def apply(self, messages: Sequence[Message], add_generation_prompt: bool, options: Mapping[str, Any]) -> str:
        """Renders normalised messages. The template is a program, so this may raise any exception."""
        return self.tokenizer.apply_chat_template(
            list(map(self._adapted, messages)), tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )

    def probe(self, messages: Sequence[Message], add_generation_prompt: bool = False, **overrides: Any) -> str:
        """Renders the messages with the run's options. Returns "" if the template refuses them."""
        try:
            return self.apply(messages, add_generation_prompt, {**self.options, **overrides})
        except Exception:
            return ""

    def _adapted(self, message: Message) -> Message:
        """Converts a normalised message to the form that this template reads."""
        adapted = dict(message)
        if self._lacks_developer and message["role"] == "developer":  # OpenAI's newer name for the system
            adapted["role"] = "system"
        if self._wants_parts:
            adapted["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            adapted |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if self._wants_arguments_as_text and "tool_calls" in message:
            adapted["tool_calls"] = [
                with_arguments(call, json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in message["tool_calls"]
            ]
        return adapted

    @cached_property
    def writes_calls(self) -> bool:
        return ARGUMENT in self.probe([QUESTION, CALL])

    @cached_property
    def variables(self) -> set[str]:
        """The variables that the template reads.

        One that it also sets, as in `{% set x = x | default(…) %}`, counts.
        """
        source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", self.source)  # transformers' own tag
        parsed = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        return {name.name for name in parsed.find_all(nodes.Name) if name.ctx == "load"}

    @cached_property
    def markup(self) -> Markup:
        """The template's markers.

        It may build one from a role's name, so its output is searched as well as its source.
        """
        system = {"role": "system", "content": ASKED}
        samples = ([QUESTION, ANSWER, QUESTION], [system, QUESTION], [QUESTION, CALL, CALL_RESULT])
        return Markup(self.tokenizer, self.source + "".join(self.probe(sample, True) for sample in samples))
