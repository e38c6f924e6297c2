"""Converts tool calls and tool schemas from other programs' formats to the one that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from rlhf.data.cells import BadContent, is_empty, parsed, without_nulls
from rlhf.data.rows import Row

ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")


def calls_of(value: Any, where: str) -> list[dict[str, Any]]:
    """Reads one tool call or several, which may be JSON text. `where` is their location within the row."""
    calls = parsed(value)
    return [_call(parsed(call), where) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any, where: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadContent(where, f"{call!r:.60} is no tool call. Give its 'name' and 'arguments' as JSON.")
    if function is not call:
        return dict(call)  # it has the standard form already
    arguments: Any = next((call[key] for key in ARGUMENT_KEYS if call.get(key) is not None), {})
    id = call.get("call_id") or call.get("id")
    identity = {"id": id} if id else {}
    return identity | {"type": "function", "function": {"name": call["name"], "arguments": arguments}}


def result_text(result: Any) -> Any:
    """A tool's result as text. A tool may return any JSON value, but a template writes only text."""
    if result is None or isinstance(result, str):
        return result or ""
    return json.dumps(result, ensure_ascii=False, default=str)


def schemas_of(value: Any) -> list[dict[str, Any]] | None:
    """Reads a row's tool schemas. None if the value plainly holds none, as the word "hammer" does."""
    tools = parsed(value)
    if isinstance(tools, str) and tools.lstrip().startswith(("[{", "{")):
        raise BadContent("", "this is not whole JSON. Give a list of the tools' schemas.")
    tools = [parsed(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    return [_schema(tool) for tool in tools] if any(isinstance(tool, Mapping) for tool in tools) else None


def _schema(tool: Any) -> dict[str, Any]:
    function = (tool.get("function") or tool) if isinstance(tool, Mapping) else None
    is_named = isinstance(function, Mapping) and isinstance(function.get("name"), str)
    if is_named and function is not tool:
        return dict(tool)
    if not is_named or (len(tool) > 1 and tool.keys().isdisjoint((*SCHEMA_KEYS, "description"))):
        raise BadContent("", f"{tool!r:.60} is no tool's JSON schema. If the column is for a reward, rename it.")
    function = {"parameters" if key in SCHEMA_KEYS else key: inner for key, inner in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def without_padding(row: Row) -> Row:
    """Removes the nulls that Arrow adds to a row's tool calls and schemas for the keys of other rows."""
    cleaned = {}
    for name, value in row.items():
        if isinstance(value, str):
            continue
        if name in ("tools", "functions", "chat_template_kwargs") and not is_empty(value):
            cleaned[name] = without_nulls(value)
        elif isinstance(value, list) and value and _may_call_tools(value[0]):
            cleaned[name] = [_unpadded(message) for message in value]
        elif _may_call_tools(value):
            cleaned[name] = _unpadded(value)
    return {**row, **cleaned} if cleaned else row


def _may_call_tools(message: Any) -> bool:
    return isinstance(message, dict) and (
        "tool_calls" in message or "function_call" in message or isinstance(message.get("content"), list)
    )


def _unpadded(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    cleaned = {key: without_nulls(message[key]) for key in ("tool_calls", "function_call") if key in message}
    parts = message.get("content")
    if isinstance(parts, list):
        cleaned["content"] = [without_nulls(p) if isinstance(p, dict) and p.get("input") else p for p in parts]
    return message | cleaned
