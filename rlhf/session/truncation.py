"""Truncates what is logged, so that no single episode can bloat a run folder. Each cut says how much it left out."""

import json
from collections.abc import Sequence
from typing import Any

from rlhf.episode import Message
from rlhf.redaction import without_known_secrets

LONGEST_NOTICE = 2_000  # characters of a warning, or of a failure's cause
MOST_MESSAGES = 64


def cut(text: str, limit: int) -> str:
    """Cuts out the middle. Both ends are kept, since a question or an answer often comes last."""
    if len(text) > limit:
        text = without_known_secrets(text)  # a secret that is cut in two would no longer be recognised
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}[… {len(text) - limit // 2 * 2:,} characters cut …]{text[-(limit // 2) :]}"


def truncate_value(value: Any, limit: int) -> Any:
    """Returns the value itself if it is short enough, and otherwise its truncated JSON."""
    text = value if isinstance(value, str) else _as_text(value)
    return value if len(text) <= limit else cut(text, limit)


def truncate_messages(messages: Sequence[Message], limit: int) -> list[Message]:
    """Truncates a conversation. The short messages stay whole, and the long ones share the room that is left."""
    kept = list(messages)
    if len(_as_text(kept)) <= limit:
        return kept
    surplus = len(kept) - MOST_MESSAGES
    if surplus > 0:
        kept[MOST_MESSAGES // 2 : -MOST_MESSAGES // 2] = [{"role": "log", "content": f"[… {surplus:,} messages cut …]"}]
    sizes = [len(_as_text(message)) for message in kept]
    shortest_first = sorted(range(len(kept)), key=sizes.__getitem__)
    for done, index in enumerate(shortest_first):
        room = limit // (len(kept) - done)
        if sizes[index] > room:
            kept[index] = _cut_message(kept[index], room)
        limit -= min(sizes[index], room)
    return kept


def _cut_message(message: Message, limit: int) -> Message:
    """Truncates a message. Its other fields, such as tool calls, are appended to its content as text."""
    others = {key: value for key, value in message.items() if key not in ("role", "content")}
    text = str(message.get("content") or "") + (f" {_as_text(others)}" if others else "")
    return {"role": cut(str(message.get("role")), 100), "content": cut(text, limit)}


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
