"""Messages → text. Prompts, demonstrations, replies and what a reward model reads all come through here."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlhf.chat.messages import THINK, BadMessage, normalised
from rlhf.chat.syntax import TurnSyntax
from rlhf.chat.template import ANSWER, CALL, QUESTION, Template
from rlhf.episode import Message
from rlhf.errors import UsageError, brief, suggestion

ROW_OPTIONS = ("tools", "chat_template_kwargs")  # the columns that a template is given
PREFILL = "continue_final_message"
REASONING_TOKEN = re.compile("think|thought|reason", re.IGNORECASE)


class RowRefused(UsageError):
    """The model would not read what the row holds."""


@dataclass(frozen=True)
class Conversation:
    """One row, ready for its template. In its texts, the markers that it merely quotes are cut."""

    renderer: "Renderer"
    messages: list[Message]
    options: dict[str, Any]
    origin: str

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False, **overrides: Any) -> str:
        """`messages` are some of its own, or stand-ins."""
        try:
            return self.renderer.template.apply(messages, add_generation_prompt, self.options | overrides)
        except Exception as error:
            raise self.refusal(
                f"the chat template refuses these messages ({brief(error)}). Mend them, or set chat_template"
            ) from None

    def render_prompt(self, messages: Sequence[Message]) -> str:
        """Up to where the policy writes. A last message of the assistant's is left open, to be continued."""
        start, end = THINK
        begun = messages[-1]["content"].lstrip() if messages[-1]["role"] == "assistant" else ""
        if (marks := self.renderer.syntax.reasoning) and begun.startswith(start) and end not in begun:
            # A template would write an empty block of reasoning before this one, or take it for the answer.
            prompt, thought = self.render(messages[:-1], True), begun.removeprefix(start)
            if prompt.rstrip().endswith(marks.start):
                return prompt + thought.lstrip("\n")
            if prompt.rstrip().endswith(marks.end):
                raise self.refusal("the prefill opens reasoning, which the chat template has switched off")
            return prompt + marks.start + thought
        if messages[-1]["role"] == "assistant" and messages[-1]["content"]:
            return self.render(messages, **{PREFILL: True})
        return self.render(messages[:-1] if messages[-1]["role"] == "assistant" else messages, True)

    def refusal(self, cause: str) -> RowRefused:
        return RowRefused(f"{self.origin}: {cause}.")


class Renderer:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        """`options` are `chat_template_kwargs`."""
        self._arguments = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        self.template = Template(tokenizer, self._for_the_template(options, "chat_template_kwargs"))
        self.markup = self.template.markup
        self.syntax = TurnSyntax(self.template)
        self.complete_shapes: set[int] = set()  # of the conversations that the template is known to write whole

    def conversation(self, messages: Sequence[Message], columns: Mapping[str, Any], origin: str) -> Conversation:
        conversation = Conversation(self, [], self._options(columns, origin), origin)
        try:
            conversation.messages.extend(self._prepared(normalised(message)) for message in messages)
        except BadMessage as fault:
            raise conversation.refusal(str(fault)) from None
        return conversation

    def idle_option(self, options: Mapping[str, Any]) -> str | None:
        """Why one of them would do nothing. To switch off what a template has not got is no mistake."""
        variables = self.template.variables
        for name, value in options.items():
            is_off = value in (None, "", [], {}) or (not value and self.syntax.reasoning is None)
            if name not in variables and name != PREFILL and not is_off:
                return f"the chat template never reads the option '{name}'.{suggestion(name, variables)}"
        return None

    def _for_the_template(self, options: Mapping[str, Any], where: str) -> dict[str, Any]:
        if taken := [
            name for name in options if name in self._arguments and name not in ("tools", "documents", PREFILL)
        ]:
            fix = "Give it as the setting chat_template" if taken[0] == "chat_template" else "Remove it"
            raise UsageError(f"{where} has '{taken[0]}', which is no variable of a template. {fix}.")
        return {name: value for name, value in options.items() if name != PREFILL}

    def _options(self, columns: Mapping[str, Any], origin: str) -> dict[str, Any]:
        """The run's, and then the row's own. The row's tools are offered beside the run's."""
        options = dict(self.template.options)
        if isinstance(own := columns.get("chat_template_kwargs"), Mapping):
            options |= self.markup.quoted(self._for_the_template(own, f"{origin}: chat_template_kwargs"))
            if cause := self.idle_option(own):
                raise UsageError(f"{origin}: {cause} Remove it from the row's chat_template_kwargs.")
        tools = columns.get("tools")
        if tools and isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools):
            wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
            offered = list(options.get("tools") or ())
            known = set(map(_tool_name, offered))
            options["tools"] = offered + [self.markup.quoted(tool) for tool in wrapped if _tool_name(tool) not in known]
        return options

    def _prepared(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return self.markup.quoted(message)
        message = self._with_its_reasoning(message)
        content, end = message["content"], self.syntax.end.stop
        # A logged answer often has its end still on it. One that only speaks of the marker has a space before it.
        said, has_end, rest = content.partition(end) if end else (content, "", "")
        if has_end and not rest.strip() and said[-1:].strip():
            content = said
        content = self.markup.quoted(content, keep=self._markers_of_answers)
        return self.markup.quoted(message | {"content": ""}) | {"content": content}

    def _with_its_reasoning(self, message: Message) -> Message:
        """Reasoning at the beginning of the content, put as this template reads it."""
        start, end = THINK
        reasoning, is_closed, answer = message["content"].partition(end)
        if not is_closed or "reasoning_content" in message or self.syntax.reasoning is None:
            return message
        before, is_opened, thought = reasoning.rpartition(start)
        if self.syntax.wants_reasoning_apart and not before.strip():
            apart = {"reasoning_content": thought.strip("\n")} if thought.strip() else {}
            return message | apart | {"content": answer.lstrip("\n")}
        # A model whose prompt opens the reasoning has written only the mark that ends it.
        return message if is_opened else message | {"content": start + message["content"]}

    @cached_property
    def reasoning_marks(self) -> list[str]:
        """Those that may stand in an answer's content."""
        own = self.syntax.reasoning
        named = [marker for marker in self.markup.markers if REASONING_TOKEN.search(marker)]
        return list(dict.fromkeys([*THINK, *named, *((own.start, own.end) if own and not own.is_channel else ())]))

    @cached_property
    def _markers_of_answers(self) -> set[str]:
        """Reasoning marks, and such tags of a tool call as the tokenizer itself counts as text, like Qwen's."""
        find, probe = self.markup.pattern.findall, self.template.probe
        of_calls = set(find(probe([QUESTION, CALL]))) - self.markup.special.keys()
        of_turns = {*find(probe([QUESTION, ANSWER, QUESTION], True)), self.syntax.end_of_call.stop}
        of_reasoning = set(find("".join(self.reasoning_marks))) - {self.syntax.end.stop}
        return of_reasoning | (of_calls - of_turns)


def _tool_name(tool: Any) -> str:
    """transformers also takes a Python function as a tool."""
    return str(tool.get("function", tool).get("name")) if isinstance(tool, Mapping) else tool.__name__
