"""Cutting what is logged, so that no one episode can bloat a folder. Each cut says how much it left out."""

import json
from collections.abc import Sequence
from typing import Any

from rlhf.episode import Message
from rlhf.redaction import without_known_secrets

LONGEST_NOTICE = 2_000  # characters of a warning, or of a failure's cause
MOST_MESSAGES = 64


def cut(text: str, limit: int) -> str:
    """Both ends are kept, since a question or an answer often comes last."""
    text = without_known_secrets(text) if len(text) > limit else text  # one that is cut in two would not be known
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}[… {len(text) - limit // 2 * 2:,} characters cut …]{text[-(limit // 2) :]}"


def cut_value(value: Any, limit: int) -> Any:
    """One that is too long becomes text."""
    text = value if isinstance(value, str) else _as_text(value)
    return value if len(text) <= limit else cut(text, limit)


def cut_messages(messages: Sequence[Message], limit: int) -> list[Message]:
    """They stay messages. The short ones stay whole, and the long ones share the room that is left."""
    kept = list(messages)
    if len(_as_text(kept)) <= limit:
        return kept
    if (surplus := len(kept) - MOST_MESSAGES) > 0:
        kept[MOST_MESSAGES // 2 : -MOST_MESSAGES // 2] = [{"role": "log", "content": f"[… {surplus:,} messages cut …]"}]
    sizes = [len(_as_text(message)) for message in kept]
    for left, place in zip(range(len(kept), 0, -1), sorted(range(len(kept)), key=sizes.__getitem__), strict=True):
        room = limit // left
        if sizes[place] > room:
            kept[place] = _cut_message(kept[place], room)
        limit -= min(sizes[place], room)
    return kept


def _cut_message(message: Message, limit: int) -> Message:
    """Its other fields, such as tool calls, follow its content as text."""
    others = {key: value for key, value in message.items() if key not in ("role", "content")}
    text = str(message.get("content") or "") + (f" {_as_text(others)}" if others else "")
    return {"role": cut(str(message.get("role")), 100), "content": cut(text, limit)}


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
