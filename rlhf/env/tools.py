"""This offers typed Python functions as tools. A model's text can only pick one by name and give it checked values."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

from rlhf.config.hooks import HookEntry
from rlhf.env.tool_call_parser import ToolCall
from rlhf.errors import UsageError, brief
from rlhf.hooks.loading import make
from rlhf.utils.specs import name_of

ADDRESS_NAME = re.compile(r"(.*_)?(url|uri|link|host|hostname|address|domain|site|server|endpoint|ip|port)s?", re.I)
# A host name or an IP address, with any port and path.
ADDRESS = re.compile(r"\s*([\w.-]+\.[a-z]{2,}|\d+(\.\d+){3}|localhost)(:\d+)?(/\S*)?\s*", re.I)


class BadCall(Exception):
    """A tool call is malformed. The policy reads the message."""


class Tool:
    """Arguments that its entry's kwargs fill are hidden from the model."""

    def __init__(self, entry: HookEntry) -> None:
        self.function = make(entry, "tool")
        self.name = name_of(self.function)
        if not callable(self.function):
            raise UsageError(f"The tool {self.name} cannot be called. Give a function.")
        inner = self.function
        fixed = set[str]()
        while isinstance(inner, partial):
            fixed |= inner.keywords.keys()
            inner = inner.func
        try:
            hints = get_type_hints(inner if inspect.isroutine(inner) else inner.__call__, include_extras=True)
            self._parameters = [p for p in inspect.signature(self.function).parameters.values() if p.name not in fixed]
            if untyped := [p.name for p in self._parameters if p.name not in hints or "VAR" in p.kind.name]:
                raise TypeError(f"'{untyped[0]}' is no single argument with a type")
            self._types = {p.name: _validator(hints[p.name]) for p in self._parameters}
            self.schema = self._schema(inspect.getdoc(inner) or self.name, hints)
        except Exception as error:
            raise UsageError(
                f"Cannot describe the tool {self.name} ({brief(error)}). Give each argument a type that JSON can hold."
            ) from None

    def _schema(self, docstring: str, hints: dict[str, Any]) -> dict[str, Any]:
        """The schema that transformers writes, which is the one that chat models are trained on.

        transformers insists on a description of each argument, so it is shown a stand-in function that has them all.
        """

        def described() -> None: ...

        purpose, descriptions, _ = parse_google_format_docstring(docstring)
        lines = "".join(f"\n    {name}: {descriptions.get(name) or name}" for name in self._types)
        described.__name__ = self.name
        described.__doc__ = f"{purpose or self.name}\n\nArgs:{lines}"
        described.__annotations__ = {name: hints[name] for name in self._types}
        vars(described)["__signature__"] = inspect.Signature(self._parameters)
        return get_json_schema(described)

    def bound(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        if unknown := [name for name in arguments if name not in self._types]:
            raise BadCall(f"{self.name} has no argument {unknown[0]!r:.60}. It takes {list(self._types)}.")
        if missing := [p.name for p in self._parameters if p.default is p.empty and p.name not in arguments]:
            raise BadCall(f"{self.name} needs the argument '{missing[0]}'.")
        values = {name: self._value(name, value) for name, value in arguments.items()}
        by_position = [values.pop(p.name, p.default) for p in self._parameters if p.kind == p.POSITIONAL_ONLY]
        return partial(self.function, *by_position, **values)

    def _value(self, name: str, value: Any) -> Any:
        try:
            return self._types[name].validate_python(value)
        except ValidationError as error:
            with suppress(ValidationError):
                if isinstance(value, str):  # some templates write every value as text
                    return self._types[name].validate_json(value)
            raise BadCall(f"The argument '{name}' of {self.name} is wrong. {error.errors()[0]['msg']}.") from None


def _validator(hint: Any) -> TypeAdapter[Any]:
    with suppress(TypeError, RuntimeError):  # a class with a config of its own takes no other
        return TypeAdapter(hint, config=ConfigDict(allow_inf_nan=False))
    return TypeAdapter(hint)


class Toolbox:
    def __init__(self, entries: Sequence[HookEntry]) -> None:
        tools = [Tool(entry) for entry in entries]
        self._tools = {tool.name: tool for tool in tools}
        self.schemas = [tool.schema for tool in tools]
        if duplicates := [tool.name for tool in tools if self._tools[tool.name] is not tool]:
            raise UsageError(f"Two tools are called {duplicates[0]}. Rename one.")

    def bound(self, call: ToolCall) -> Callable[[], Any]:
        """The tool with its arguments, ready to run."""
        if call.error:
            raise BadCall(call.error)
        if call.name not in self._tools:
            raise BadCall(f"There is no tool {call.name!r:.60}. There are {list(self._tools)}.")
        return self._tools[call.name].bound(call.arguments)


def names_an_address(value: Any) -> bool:
    """Whether a call's arguments may say where the tool is to connect."""
    if isinstance(value, dict):
        return any(ADDRESS_NAME.fullmatch(key) or names_an_address(inner) for key, inner in value.items())
    if isinstance(value, list):
        return any(map(names_an_address, value))
    return isinstance(value, str) and ("://" in value or bool(ADDRESS.fullmatch(value)))


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value, fallback=str)


def as_text(result: Any) -> str:
    with suppress(TypeError, ValueError):
        if not isinstance(result, str):
            result = json.dumps(result, ensure_ascii=False, default=_jsonable)
    return str(result).encode(errors="replace").decode()
