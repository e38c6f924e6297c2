"""Renders messages to text. Prompts, demonstrations, replies and a reward model's input all come through here."""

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
    """A row is refused because the model would not read what it holds."""


@dataclass(frozen=True)
class Conversation:
    """One row, ready for its template. The markers that its texts merely quote are escaped (see `Markup.quoted`)."""

    renderer: "Renderer"
    messages: list[Message]
    options: dict[str, Any]
    origin: str

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False, **overrides: Any) -> str:
        """Applies the template with this row's options. `messages` are some of the row's own, or placeholders."""
        try:
            return self.renderer.template.apply(messages, add_generation_prompt, self.options | overrides)
        except Exception as error:
            raise self.refusal(
                f"the chat template refuses these messages ({brief(error)}). Fix them, or set chat_template"
            ) from None

    def render_prompt(self, messages: Sequence[Message]) -> str:
        """Renders up to where the policy starts writing. A last assistant message is a prefill, and is left open."""
        start, end = THINK
        *earlier, last = messages
        if last["role"] != "assistant":
            return self.render(messages, True)
        if not last["content"]:
            return self.render(earlier, True)
        prefill = last["content"].lstrip()
        marks = self.renderer.syntax.reasoning
        if not (marks and prefill.startswith(start) and end not in prefill):
            return self.render(messages, **{PREFILL: True})
        # The prefill opens reasoning. A template would write an empty block before it, or take it for the answer.
        prompt = self.render(earlier, True)
        thought = prefill.removeprefix(start)
        if prompt.rstrip().endswith(marks.start):
            return prompt + thought.lstrip("\n")
        if prompt.rstrip().endswith(marks.end):
            raise self.refusal("the prefill opens reasoning, which the chat template has switched off")
        return prompt + marks.start + thought

    def refusal(self, cause: str) -> RowRefused:
        return RowRefused(f"{self.origin}: {cause}.")


class Renderer:
    """Prepares rows for one tokenizer's chat template. `options` are the run's `chat_template_kwargs`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._reserved_names = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        self.template = Template(tokenizer, self._template_options(options, "chat_template_kwargs"))
        self.markup = self.template.markup
        self.syntax = TurnSyntax(self.template)
        self.complete_shapes: set[int] = set()  # `refuse_omissions` caches here the shapes that have passed

    def conversation(self, messages: Sequence[Message], columns: Mapping[str, Any], origin: str) -> Conversation:
        conversation = Conversation(self, [], self._row_options(columns, origin), origin)
        try:
            conversation.messages.extend(self._prepared(normalised(message)) for message in messages)
        except BadMessage as error:
            raise conversation.refusal(str(error)) from None
        return conversation

    def unused_option(self, options: Mapping[str, Any]) -> str | None:
        """Says which option the template never reads, if any. Switching off a feature that it lacks is no mistake."""
        variables = self.template.variables
        for name, value in options.items():
            is_off = value in (None, "", [], {}) or (not value and self.syntax.reasoning is None)
            if name not in variables and name != PREFILL and not is_off:
                return f"the chat template never reads the option '{name}'.{suggestion(name, variables)}"
        return None

    def _template_options(self, options: Mapping[str, Any], where: str) -> dict[str, Any]:
        """The options to pass to the template. Refuses one that `apply_chat_template` would take for itself."""
        for name in options:
            if name in self._reserved_names and name not in ("tools", "documents", PREFILL):
                fix = "Give it as the setting chat_template" if name == "chat_template" else "Remove it"
                raise UsageError(f"{where} has '{name}', which is no variable of a template. {fix}.")
        return {name: value for name, value in options.items() if name != PREFILL}

    def _row_options(self, columns: Mapping[str, Any], origin: str) -> dict[str, Any]:
        """The run's options, overridden by the row's. The row's tools are offered beside the run's."""
        options = dict(self.template.options)
        overrides = columns.get("chat_template_kwargs")
        if isinstance(overrides, Mapping):
            options |= self.markup.escaped(self._template_options(overrides, f"{origin}: chat_template_kwargs"))
            if cause := self.unused_option(overrides):
                raise UsageError(f"{origin}: {cause} Remove it from the row's chat_template_kwargs.")
        tools = columns.get("tools")
        if tools and isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools):
            wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
            offered = list(options.get("tools") or ())
            offered_names = set(map(_tool_name, offered))
            options["tools"] = offered + [
                self.markup.escaped(tool) for tool in wrapped if _tool_name(tool) not in offered_names
            ]
        return options

    def _prepared(self, message: Message) -> Message:
        """Escapes the markers that a message quotes. An answer keeps its reasoning marks and tool call tags."""
        if message["role"] != "assistant":
            return self.markup.escaped(message)
        message = self._with_native_reasoning(message)
        content = message["content"]
        if end := self.syntax.end.stop:
            # A logged answer often still has its end marker. One that only mentions the marker has a space before it.
            text, has_end, rest = content.partition(end)
            if has_end and not rest.strip() and text[-1:].strip():
                content = text
        content = self.markup.escaped(content, keep=self._markers_allowed_in_answers)
        return self.markup.escaped(message | {"content": ""}) | {"content": content}

    def _with_native_reasoning(self, message: Message) -> Message:
        """Converts a `<think>` block at the start of the content to the form that this template reads."""
        start, end = THINK
        reasoning, is_closed, answer = message["content"].partition(end)
        if not is_closed or "reasoning_content" in message or self.syntax.reasoning is None:
            return message
        before, is_opened, thought = reasoning.rpartition(start)
        if self.syntax.needs_reasoning_key and not before.strip():
            reasoning_key = {"reasoning_content": thought.strip("\n")} if thought.strip() else {}
            return message | reasoning_key | {"content": answer.lstrip("\n")}
        # A model whose prompt opens the reasoning has written only the mark that ends it.
        return message if is_opened else message | {"content": start + message["content"]}

    @cached_property
    def reasoning_marks(self) -> list[str]:
        """The reasoning marks that may occur in an answer's content."""
        marks = [*THINK, *filter(REASONING_TOKEN.search, self.markup.markers)]
        reasoning = self.syntax.reasoning
        if reasoning and not reasoning.is_channel:
            marks += [reasoning.start, reasoning.end]
        return list(dict.fromkeys(marks))

    @cached_property
    def _markers_allowed_in_answers(self) -> set[str]:
        """The reasoning marks, and the tool call tags that the tokenizer does not count as special, such as Qwen's."""
        find = self.markup.pattern.findall
        probe = self.template.probe
        call_markers = set(find(probe([QUESTION, CALL]))) - self.markup.special.keys()
        turn_markers = {*find(probe([QUESTION, ANSWER, QUESTION], True)), self.syntax.end_of_call.stop}
        reasoning_markers = set(find("".join(self.reasoning_marks))) - {self.syntax.end.stop}
        return reasoning_markers | (call_markers - turn_markers)


def _tool_name(tool: Any) -> str:
    """transformers also takes a Python function as a tool."""
    return str(tool.get("function", tool).get("name")) if isinstance(tool, Mapping) else tool.__name__
