"""Adds to a prompt the other columns that the model must read: system prompt, history, passages, tools, options."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from rlhf.chat.messages import INSTRUCTING_ROLES, as_messages
from rlhf.data.cells import NO, BadContent, is_empty, parsed, plain, read_field, word_of
from rlhf.data.conversations import MEDIA, cell_content, content_of, joined_text, text_of
from rlhf.data.passages import holds_all, lacks_choices, single_spaced, strings_in, unseen_passages
from rlhf.data.rows import Row
from rlhf.data.tool_use import schemas_of
from rlhf.episode import Message, Observation
from rlhf.utils.columns import plain_name

SYSTEM = ("system", "system_prompt", "systemprompt", "system_message", "system_instruction", "sys_prompt")
HISTORY = ("history", "chat_history", "conversation_history", "dialogue_history", "dialog_history", "message_history")
PASSAGES = ("context", "contexts", "passage", "passages", "document", "documents", "article", "paragraph", "input")
CHOICES = ("choices", "options")
TOOLS = ("tools", "functions")
TEMPLATE_OPTIONS = ("chat_template_kwargs", "enable_thinking")
# A history may be a list of records, each with a question and its answer under one of these keys.
QUESTION_KEYS = ("user", "human", "prompt", "query", "question", "input")
ANSWER_KEYS = ("assistant", "bot", "ai", "gpt", "response", "answer", "output")


class ContextColumns(NamedTuple):
    """The names of a row's columns that hold context, by kind."""

    system: list[str]
    history: list[str]
    passages: list[str]
    choices: list[str]
    tools: list[str]
    template_options: list[str]
    media: list[str]


@lru_cache(maxsize=1024)  # most rows of a file have the same columns
def context_columns(columns: tuple[str, ...], taken: frozenset[str]) -> ContextColumns | None:
    """Sorts the columns by kind, or returns None if none holds context.

    `taken` are the plain names of the columns that have another use.
    """
    free = [column for column in columns if plain_name(column) not in taken]
    kinds = SYSTEM, HISTORY, PASSAGES, CHOICES, TOOLS, TEMPLATE_OPTIONS, MEDIA
    context = ContextColumns(*([column for column in free if plain_name(column) in kind] for kind in kinds))
    return context if any(context) else None


def refuse_media(row: Row, context: ContextColumns) -> None:
    for name, value in _filled_cells(row, context.media):
        if word_of(value) not in ("false", "0", "none", "null"):
            raise media_refusal(name)


def media_refusal(name: str) -> BadContent:
    return BadContent(
        f", field '{name}'",
        "the row has images, audio or video, and the model is shown only text. Remove such rows or, if their text "
        "stands by itself, the column.",
    )


def template_columns(row: Row, context: ContextColumns) -> dict[str, Any]:
    """Returns the row's `tools` and `chat_template_kwargs`, parsed, if it has them."""
    columns: dict[str, Any] = {}
    for name, value in _filled_cells(row, context.tools):
        if schemas := read_field(name, schemas_of, value):
            columns.setdefault("tools", schemas)
    options: dict[str, Any] = {}
    for name, value in _filled_cells(row, context.template_options):
        if plain_name(name) == "enable_thinking":
            options.setdefault("enable_thinking", word_of(value) not in NO)
        elif isinstance(row_options := parsed(value), Mapping):
            options |= row_options
        else:
            raise BadContent(f", field '{name}'", f"{value!r:.60} is no JSON object. Fix it, or rename the column.")
    if options:
        columns["chat_template_kwargs"] = options
    return columns


def with_passages(content: Observation, row: Row, names: list[str]) -> Observation:
    """Puts each passage before the question, and an `input` after it, unless the prompt has it already."""
    prompt_text = joined_text(content)
    for name, value in reversed(list(_filled_cells(row, names))):
        is_input = plain_name(name) == "input"
        passages = parsed(value) if plain_name(name).endswith("s") else value  # a table holds a list as text
        if is_input and not isinstance(content, str):
            continue
        texts = read_field(name, partial(unseen_passages, prompt=prompt_text), passages)
        if not texts:
            continue
        if not isinstance(content, str):
            raise BadContent(
                f", field '{name}'",
                "the conversation lacks this text, so the model would not see it. Put it into a message, or rename "
                "the column. A passage is also left out if prompt_column names the conversation.",
            )
        if is_input and content in texts[0]:  # this input is the question again, in some other model's format
            continue
        content = prompt_text = text_of("\n\n".join([content, *texts] if is_input else [*texts, content]))
    return content


def refuse_unseen_choices(content: Observation, row: Row, context: ContextColumns) -> None:
    """Refuses a multiple-choice question whose text lacks its choices.

    We cannot add them: whether they go by letter or by number must agree with the answers, and only the user knows.
    """
    for name, value in _filled_cells(row, context.choices):
        if isinstance(content, str) and lacks_choices(content, parsed(value)):
            raise BadContent(
                f", field '{name}'",
                f"the question lacks these, so the model would not see them. Give prompt_column a template, with "
                f'"{{{name}}}" in it or without.',
            )


def with_earlier_turns(content: Observation, row: Row, context: ContextColumns, answers: Any = None) -> Observation:
    """Puts the system prompt and the history before the prompt, unless it has them already.

    `answers` holds the row's own answers, if the command reads them.
    """
    histories = {name: _parsed_history(name, value) for name, value in _filled_cells(row, context.history)}
    if prose_columns := [name for name, turns in histories.items() if isinstance(turns, str)]:
        content = with_passages(content, row, prose_columns)
    messages = as_messages(content)
    original_length = len(messages)
    for name, turns in histories.items():
        if isinstance(content, str) and holds_all(content, turns):
            continue
        full_history = read_field(name, _history_messages, turns)
        history = _before_the_question(full_history, messages, answers)
        if not (_is_within(full_history, messages) or _is_within(history, messages)):
            start = 1 if messages[0]["role"] == "system" else 0
            messages = [*messages[:start], *history, *messages[start:]]
    for name, value in _filled_cells(row, context.system):
        if isinstance(value, bool | int | float):
            continue
        text = read_field(name, _system_prompt, value)
        if messages[0]["role"] not in INSTRUCTING_ROLES:
            is_in_prompt = isinstance(content, str) and holds_all(content, text) and content != text
            if not is_in_prompt:
                messages = [{"role": "system", "content": text}, *messages]
        elif text.strip() not in messages[0]["content"]:
            raise BadContent(f", field '{name}'", "the row has another system prompt too. Keep one of the two.")
    return content if len(messages) == original_length else messages


def _filled_cells(row: Row, names: list[str]) -> Iterator[tuple[str, Any]]:
    return ((name, row[name]) for name in names if not is_empty(row[name]))


def _system_prompt(value: Any) -> str:
    """The text of a system prompt, which may also be a message, or a list of parts as Anthropic's is."""
    message = value if isinstance(value, Mapping) else {"content": plain(value)}
    return content_of([{**message, "role": "system"}])[0]["content"]  # type: ignore[index]


def _parsed_history(name: str, cell: Any) -> Any:
    """The turns in the cell, or its text if the history is prose, such as a patient's."""
    history = parsed(cell)
    if isinstance(history, str):
        return read_field(name, partial(cell_content, is_conversation=True), history)
    return history


def _history_messages(turns: Any) -> list[Message]:
    """Converts messages, or pairs of a question and its answer. Numbers and prose give no messages."""
    if isinstance(turns, str) or not strings_in(turns):
        return []
    messages: list[Any] = []
    for turn in turns if isinstance(turns, list) else [turns]:
        if isinstance(turn, Mapping) and ("role" in turn or "from" in turn):
            messages.append(turn)
            continue
        if isinstance(turn, Mapping):
            turn = [turn[key] for keys in (QUESTION_KEYS, ANSWER_KEYS) for key in keys if key in turn]
        if not isinstance(turn, list) or len(turn) != 2:
            raise BadContent("", "give messages, or pairs of a question and its answer. Or rename the column.")
        messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    return content_of(messages)  # type: ignore[return-value]


def _before_the_question(history: list[Message], messages: list[Message], answers: Any) -> list[Message]:
    """Cuts the history off at the current question. Logs often keep that in the history, and even its answer."""
    question = next((single_spaced(m["content"]) for m in reversed(messages) if m["role"] == "user"), None)
    answer_texts = set(map(single_spaced, strings_in(answers)))
    for index in reversed(range(len(history))):
        if history[index]["role"] == "user" and single_spaced(history[index]["content"]) == question:
            reply = single_spaced(history[index + 1]["content"]) if index + 1 < len(history) else ""
            # If another answer follows, this is an earlier turn in which the user asked the same.
            if not answer_texts or not reply or reply in answer_texts:
                return history[:index]
    return history


def _is_within(history: list[Message], messages: list[Message]) -> bool:
    """Whether the conversation begins with this history, system prompts aside."""

    def turns(conversation: list[Message]) -> list[tuple[str, str]]:
        return [(message["role"], message["content"]) for message in conversation if message["role"] != "system"]

    if history and history[0]["role"] == "system" and history[0] not in messages:
        return False
    earlier = turns(history)
    return turns(messages)[: len(earlier)] == earlier
