"""The columns beside a prompt that the model is meant to read: system prompt, history, passages, tools and options."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from rlhf.data.cells import BadContent, is_empty, parsed, plain, word_of
from rlhf.data.conversations import MEDIA, cell_content, content_of, text_of
from rlhf.data.passages import holds_all, lacks_choices, spaced, strings_in, unseen_passages
from rlhf.data.tool_use import schemas_of
from rlhf.episode import Message, Observation
from rlhf.utils.columns import plain_name

Row = Mapping[str, Any]

SYSTEM = ("system", "system_prompt", "systemprompt", "system_message", "system_instruction", "sys_prompt")
HISTORY = ("history", "chat_history", "conversation_history", "dialogue_history", "dialog_history", "message_history")
PASSAGES = ("context", "contexts", "passage", "passages", "document", "documents", "article", "paragraph", "input")
CHOICES = ("choices", "options")
TOOLS = ("tools", "functions")
TEMPLATE_OPTIONS = ("chat_template_kwargs", "enable_thinking")
# The two keys of an exchange in a history.
ASKED, ANSWERED = (
    ("user", "human", "prompt", "query", "question", "input"),
    ("assistant", "bot", "ai", "gpt", "response", "answer", "output"),
)


class Context(NamedTuple):
    """A row's columns of each kind."""

    system: list[str]
    history: list[str]
    passages: list[str]
    choices: list[str]
    tools: list[str]
    template_options: list[str]
    media: list[str]


@lru_cache(maxsize=1024)  # most rows of a file have the same columns
def context_columns(columns: tuple[str, ...], taken: frozenset[str]) -> Context | None:
    """None if it has none. `taken` are the plain names of the columns that have another use."""
    free = [column for column in columns if plain_name(column) not in taken]
    kinds = SYSTEM, HISTORY, PASSAGES, CHOICES, TOOLS, TEMPLATE_OPTIONS, MEDIA
    found = Context(*([column for column in free if plain_name(column) in kind] for kind in kinds))
    return found if any(found) else None


def refuse_media(row: Row, context: Context) -> None:
    for name, value in _filled(row, context.media):
        if word_of(value) not in ("false", "0", "none", "null"):
            raise media_refusal(name)


def media_refusal(name: str) -> BadContent:
    return BadContent(
        f", field '{name}'",
        "the row has images, audio or video, and the model is shown only text. Remove such rows or, if their text "
        "stands by itself, the column.",
    )


def template_columns(row: Row, context: Context) -> dict[str, Any]:
    """`tools` and `chat_template_kwargs`, parsed, where the row has them."""
    found: dict[str, Any] = {}
    for name, value in _filled(row, context.tools):
        if schemas := _in_field(name, schemas_of, value):
            found.setdefault("tools", schemas)
    options: dict[str, Any] = {}
    for name, value in _filled(row, context.template_options):
        if plain_name(name) == "enable_thinking":
            options.setdefault("enable_thinking", word_of(value) not in ("false", "0", "no"))
        elif isinstance(given := parsed(value), Mapping):
            options |= given
        else:
            raise BadContent(f", field '{name}'", f"{value!r:.60} is no JSON object. Mend it, or rename the column.")
    return found | ({"chat_template_kwargs": options} if options else {})


def with_passages(content: Observation, row: Row, names: list[str]) -> Observation:
    """A passage goes before the question, and an `input` after it, unless the prompt has it already."""
    shown = content if isinstance(content, str) else "\n".join(message["content"] for message in content)
    for name, value in reversed(list(_filled(row, names))):
        is_input = plain_name(name) == "input"
        passages = parsed(value) if plain_name(name).endswith("s") else value  # a table holds a list as text
        if is_input and not isinstance(content, str):
            continue
        if not (texts := _in_field(name, partial(unseen_passages, prompt=shown), passages)):
            continue
        if not isinstance(content, str):
            raise BadContent(
                f", field '{name}'",
                "the conversation lacks this text, so the model would not see it. Put it into a message, or rename "
                "the column. A passage is also left out if prompt_column names the conversation.",
            )
        if not (is_input and content in texts[0]):  # such an input is the question again, in some other model's format
            content = shown = text_of("\n\n".join([content, *texts] if is_input else [*texts, content]))
    return content


def refuse_unseen_choices(content: Observation, row: Row, context: Context) -> None:
    """How they are listed, and whether by letter or number, must agree with the answers. Only the user knows that."""
    for name, value in _filled(row, context.choices):
        if isinstance(content, str) and lacks_choices(content, parsed(value)):
            raise BadContent(
                f", field '{name}'",
                f"the question lacks these, so the model would not see them. Give prompt_column a template, with "
                f'"{{{name}}}" in it or without.',
            )


def with_earlier_turns(content: Observation, row: Row, context: Context, answers: Any = None) -> Observation:
    """The system prompt, then the history, then the prompt. What the prompt has already is not added again.

    `answers` holds the row's own answers, if the command reads them.
    """
    histories = {name: _structure(name, value) for name, value in _filled(row, context.history)}
    if prose := [name for name, turns in histories.items() if isinstance(turns, str)]:
        content = with_passages(content, row, prose)
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    own = len(messages)
    for name, turns in histories.items():
        if isinstance(content, str) and holds_all(content, turns):
            continue
        whole = _in_field(name, _history, turns)
        history = _before_the_question(whole, messages, answers)
        if not (_is_within(whole, messages) or _is_within(history, messages)):
            start = int(messages[0]["role"] == "system")
            messages = [*messages[:start], *history, *messages[start:]]
    for name, value in _filled(row, context.system):
        if isinstance(value, bool | int | float):
            continue
        text = _in_field(name, _system_prompt, value)
        if messages[0]["role"] not in ("system", "developer"):
            if not (isinstance(content, str) and holds_all(content, text) and content != text):
                messages = [{"role": "system", "content": text}, *messages]
        elif text.strip() not in messages[0]["content"]:
            raise BadContent(f", field '{name}'", "the row has another system prompt too. Keep one of the two.")
    return content if len(messages) == own else messages


def _filled(row: Row, names: list[str]) -> Iterator[tuple[str, Any]]:
    return ((name, row[name]) for name in names if not is_empty(row[name]))


def _in_field(name: str, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except BadContent as fault:
        raise BadContent(f", field '{name}'{fault.args[0]}", fault.args[1]) from None


def _system_prompt(value: Any) -> str:
    """It may be in parts, as Anthropic's is, or be a message."""
    message = value if isinstance(value, Mapping) else {"content": plain(value)}
    return content_of([{**message, "role": "system"}])[0]["content"]  # type: ignore[index]


def _structure(name: str, history: Any) -> Any:
    """Text if the history is prose, such as a patient's."""
    if not isinstance(found := parsed(history), str):
        return found
    return _in_field(name, lambda text: cell_content(text, is_conversation=True), found)


def _history(turns: Any) -> list[Message]:
    """Of messages, or of exchanges: a question and its answer. Numbers and prose are no turns."""
    if isinstance(turns, str) or not strings_in(turns):
        return []
    messages: list[Any] = []
    for turn in turns if isinstance(turns, list) else [turns]:
        if isinstance(turn, Mapping) and ("role" in turn or "from" in turn):
            messages.append(turn)
            continue
        if isinstance(turn, Mapping):
            turn = [turn[key] for keys in (ASKED, ANSWERED) for key in keys if key in turn]
        if not isinstance(turn, list) or len(turn) != 2:
            raise BadContent("", "give messages, or pairs of a question and its answer. Or rename the column.")
        messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    return content_of(messages)  # type: ignore[return-value]


def _before_the_question(history: list[Message], messages: list[Message], answers: Any) -> list[Message]:
    """Logs often keep the current question in the history, and even its answer."""
    question = next((spaced(m["content"]) for m in reversed(messages) if m["role"] == "user"), None)
    own = set(map(spaced, strings_in(answers)))
    for place in reversed(range(len(history))):
        if history[place]["role"] == "user" and spaced(history[place]["content"]) == question:
            reply = spaced(history[place + 1]["content"]) if place + 1 < len(history) else ""
            if not own or not reply or reply in own:  # with another answer, the user has only said it again
                return history[:place]
    return history


def _is_within(history: list[Message], messages: list[Message]) -> bool:
    """Whether the conversation begins with this history, system prompts aside."""
    earlier, whole = ([(m["role"], m["content"]) for m in own if m["role"] != "system"] for own in (history, messages))
    has_its_system = all(message in messages for message in history[:1] if message["role"] == "system")
    return has_its_system and whole[: len(earlier)] == earlier
