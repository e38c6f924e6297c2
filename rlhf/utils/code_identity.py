"""Fingerprints the user's code, to tell whether it is still what a checkpoint was trained with.

The digest is of the loaded objects: a function's instructions, and whatever it can reach by name. So comments, layout
and the rest of its file do not count. A library's objects count by their names, so that the library may be upgraded.
"""

import dis
import hashlib
import inspect
import math
import os
import re
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from functools import cache, cached_property, partial
from importlib.machinery import PathFinder
from numbers import Number
from pathlib import Path, PurePath
from string import Template
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import psutil

from rlhf.redaction import holds_secrets, is_a_key, masked, without_given_secrets

PREFIX = "code-"  # the first release's digests have none
OUR_PACKAGES = tuple(Path(__file__).resolve().parents[2] / name for name in ("rlhf", "reward_models"))
LIBRARY_FOLDERS = (*OUR_PACKAGES, Path(sysconfig.get_path("stdlib")).resolve())
# A script may keep the run's length among the values that its reward reads. Raising it to resume is no edit.
RUN_LENGTH_NAME = re.compile(r"((num|n|max|total)_?)?(iterations|epochs)", re.IGNORECASE)
LOOKS_UP_NAMES = {"getattr", "globals", "vars", "eval"}
LARGEST_ARRAY = 2**16  # elements. A larger one counts by its shape
MOST_NESTED_SETS = 2  # each member is digested by itself, and may lead back to its set
VIEWS: Any = (type({}.keys()), type({}.values()), type({}.items()))
GUESSABLE_WORD = re.compile(r"[^\W\d_]{1,16}|\d{1,5}")  # a guessing game's "secret" is data, and no API key
TEMPORARY = re.compile(r"(.*)[a-z0-9_]{8}(\.\w+)?")  # as tempfile names a file, after its prefix
TIME_STAMP = re.compile(r"(?<!\d)(?:(2\d{3}[-_]?\d\d[-_]?\d\d[-_T ]?\d\d[-_:]?\d\d)[-_:.\d]*|(\d{10})(?!\d)[.\d]*)")
TIMER_NAME = re.compile(r".*(start|beg[aiu]n|time|last).*|_?t0?", re.IGNORECASE)

_digest_at_start: dict[str, str] = {}  # maps the digest at a run's end to the one at its start


class CodeFingerprint:
    """The digest of a function, class or object, as it is when a run begins."""

    def __init__(self, value: Any) -> None:
        self._value = value
        digest = _digest(value)
        self.digest = _digest_at_start.get(digest, digest)

    def run_has_ended(self) -> None:
        """Notes what the run itself changed, such as a cache, so that a resume in this process sees no edit."""
        if (digest := _digest(self._value)) != self.digest:
            _digest_at_start[digest] = self.digest


def _digest(root: Any, set_depth: int = 0) -> str:
    digest = hashlib.sha256()
    pending = [("", root)]
    seen: dict[int, Any] = {}  # it holds each object, so that no id is used twice
    while pending:
        name, value = pending.pop()
        if RUN_LENGTH_NAME.fullmatch(name) and isinstance(value, int | float):
            continue
        description = _describe_scalar(name, value)
        if description is None and id(value) not in seen:
            seen[id(value)] = value
            description, parts = _describe_compound(value, value is root, set_depth)
            pending += parts
            pending += _collection_extras(value)
        digest.update(f"{name}={description}\0".encode(errors="replace"))
    return PREFIX + digest.hexdigest()[:16]


def _describe_scalar(name: str, value: Any) -> str | None:
    """Returns None for a value that has parts. Folders, API keys and time stamps are left out, as they may change."""
    if _is_path(value):
        return _without_time_stamps(_stable_name(PurePath(value)))
    if isinstance(value, str):
        return _without_keys(name, _without_time_stamps(value))
    if isinstance(value, int | float) and _is_clock_reading(name, value):
        return "now"
    if isinstance(value, list | tuple | dict) and holds_secrets(name):
        texts = value.values() if isinstance(value, dict) else value
        if all(isinstance(text, str) for text in texts):
            return repr(value if _is_of_a_game(name, texts) else masked(value, name, is_users_own=True))
    if isinstance(value, re.Pattern):
        return f"{value.pattern!r} {value.flags}"
    if isinstance(value, Enum):
        return None if _is_users_class(type(value)) else repr(value)
    if isinstance(value, Number | timedelta):
        return str(value)
    return repr(value) if value is None or isinstance(value, bytes | range) else None


def _is_path(value: Any) -> bool:
    """Whether the value looks like a path. It need not exist, since the run itself may create it."""
    if isinstance(value, str) and os.path.isabs(value) and "\n" not in value:
        parts = PurePath(value).parts
        return len(parts) > 2 and os.path.isdir(PurePath(*parts[:2]))
    return isinstance(value, PurePath)


def _stable_name(path: PurePath) -> str:
    match = TEMPORARY.fullmatch(path.name)
    is_temporary = match and (match[1] == tempfile.gettempprefix() or str(path.parent) == tempfile.gettempdir())
    return "temporary" if is_temporary else path.name


@cache
def _process_start_time() -> float:
    return psutil.Process().create_time() - 2  # the system rounds it


def _is_clock_reading(name: str, number: float) -> bool:
    """Whether the number is a time that this process has read, as a script does to log how long it has run."""
    start = _process_start_time()
    now = time.time()
    is_timer = isinstance(number, float) and TIMER_NAME.fullmatch(name) and round(number, 4) != number
    if is_timer and number < start:  # it may be from the monotonic clock
        number = number + now - time.monotonic()
    return start <= number <= now


def _without_time_stamps(text: str) -> str:
    """Replaces the time stamps that this process has made, as in the name of a log file."""

    def replaced(match: re.Match[str]) -> str:
        if match[2]:
            return "now" if _is_clock_reading("", int(match[2])) else match[0]
        minute = re.sub(r"\D", "", match[1])
        for zone in (time.localtime, time.gmtime):
            first, last = (time.strftime("%Y%m%d%H%M", zone(moment)) for moment in (_process_start_time(), time.time()))
            if first <= minute <= last:
                return "now"
        return match[0]

    return TIME_STAMP.sub(replaced, text)


def _without_keys(name: str, text: str) -> str:
    if _is_of_a_game(name, [text]):
        return text
    if holds_secrets(name) or is_a_key(name, text):
        return masked(text, name, is_users_own=True)
    return without_given_secrets(masked(text, name))  # it is data, even if it looks random, as a digest does


def _is_of_a_game(name: str, texts: Iterable[str]) -> bool:
    return "secret" in name.lower() and all(map(GUESSABLE_WORD.fullmatch, texts))


Members = Iterable[tuple[str, Any]]


def _describe_compound(value: Any, is_root: bool, set_depth: int) -> tuple[str, Members]:
    """Returns a description of the value itself, and its named parts, which are digested in turn."""
    if isinstance(value, CodeType):
        return _instructions(value)
    if isinstance(value, FunctionType):
        return _function(value)
    if isinstance(value, MethodType):
        return "method", [("", value.__func__), ("", value.__self__)]
    if isinstance(value, partial):
        return "partial", [("", value.func), ("", value.args), *value.keywords.items()]
    if isinstance(value, staticmethod | classmethod | property | cached_property):
        return "", [("", getattr(value, name, None)) for name in ("__func__", "fget", "func")]
    if isinstance(value, ModuleType):  # a function adds those of its attributes that it names
        return "module", []
    if isinstance(value, type):
        return _class(value)
    if isinstance(value, list | tuple | deque) or type(value) in VIEWS:
        return f"sequence {len(value)}", [("", item) for item in value]
    if isinstance(value, set | frozenset):
        too_deep = set_depth >= MOST_NESTED_SETS
        digests = (_describe_scalar("", item) or ("" if too_deep else _digest(item, set_depth + 1)) for item in value)
        return "set", [("", digest) for digest in sorted(digests)]
    if isinstance(value, Template):
        return "template", [("", value.template)]
    if isinstance(value, dict | MappingProxyType):
        return "dict", [part for key, item in value.items() for part in _dict_entry(key, item)]
    return _object(value, is_root)


def _collection_extras(value: Any) -> Members:
    """Yields what a collection has besides its items: a default factory, or the user's subclass and attributes."""
    if isinstance(value, defaultdict):
        yield "", value.default_factory
    if isinstance(value, list | tuple | dict | set | frozenset) and _is_users_class(type(value)):
        yield "", type(value)
        yield from getattr(value, "__dict__", {}).items()


def _dict_entry(key: Any, item: Any) -> Members:
    return [(key, item)] if isinstance(key, str) else [("", key), ("", item)]


def _instructions(code: CodeType) -> tuple[str, Members]:
    """Describes the bytecode. Only constants that are loaded count, so a docstring does not."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    constants = [step.argval for step in steps if step.opname in ("LOAD_CONST", "RETURN_CONST")]
    constants += [code.co_consts[step.arg or 0] for step in steps if step.opname == "KW_NAMES"]
    names = [step.opname if step.opcode in dis.hasconst else f"{step.opname} {step.argval}" for step in steps]
    return " ".join(names), [("", constant) for constant in constants]


def _function(function: FunctionType) -> tuple[str, Members]:
    code = function.__code__
    bound = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            bound[name] = cell.cell_contents
    if not _is_users_file(code.co_filename):  # its closure holds a factory's arguments, or a decorated function
        arguments = [(name, value) for name, value in bound.items() if callable(value) or _describe_scalar(name, value)]
        return function.__name__, [*arguments, ("", getattr(function, "registry", None))]  # singledispatch's
    steps = _steps(code)
    names = dict.fromkeys(name for inner in _code_objects(code) for name in inner.co_names)
    used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    reached = {name: function.__globals__[name] for name in names if name in used and name in function.__globals__}
    if "globals" in names:
        reached |= _module_functions(function.__globals__)
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    parts = [("", code), *defaults, *(function.__kwdefaults__ or {}).items()]
    parts += [part for name, value in (bound | reached).items() for part in _fields_read(name, value, steps)]
    parts += vars(function).items()
    parts += _attributes_of_modules([*bound.values(), *reached.values()], names)
    parts += [("", imported) for imported in _imported_by(code, set())]
    return "function", [(name, value) for name, value in parts if not _is_folder_of(code, value)]


def _fields_read(name: str, value: Any, steps: list[dis.Instruction]) -> Members:
    """Narrows a script's settings to the fields that the code reads, as in `args.weight` or `SETTINGS["weight"]`."""
    is_record = _is_users_class(type(value)) or type(value).__name__ in ("Namespace", "SimpleNamespace")
    is_dict = type(value) is dict
    attributes = getattr(value, "__dict__", {}) if is_record else {}
    fields = value if is_dict else attributes
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    read = {}
    for load, first, second in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
        if load.argval == name and load.opname.endswith(("_GLOBAL", "_NAME", "DEREF", "_GLOBALS")):
            is_item = (first.opname, second.opname) == ("LOAD_CONST", "BINARY_SUBSCR")
            is_field = is_item if is_dict else first.opname == "LOAD_ATTR"
            if not is_field or not isinstance(first.argval, str) or first.argval not in fields:
                return [(name, value)]
            read[first.argval] = fields[first.argval]
    return read.items() if read and not holds_secrets(name) else [(name, value)]


def _is_folder_of(code: CodeType, value: Any) -> bool:
    """Whether the value is a folder above the code, like `Path(__file__).parent`. The project may be renamed."""
    return _is_path(value) and PurePath(value) in Path(code.co_filename).resolve().parents


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _attributes_of_modules(values: list[Any], names: Mapping[str, None]) -> Members:
    """Returns the named attributes of the user's modules, as in `helper.points` and `package.helper.points`."""
    modules = [value for value in values if isinstance(value, ModuleType)]
    parts: list[tuple[str, Any]] = []
    for module in filter(_is_users_module, modules):  # the list grows as submodules are found
        members = {name: vars(module)[name] for name in names if name in vars(module)}
        if LOOKS_UP_NAMES & names.keys():
            members |= _module_functions(vars(module))
        modules += [value for value in members.values() if isinstance(value, ModuleType) and value not in modules]
        parts += members.items()
    return parts


def _module_functions(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the functions that a module defines. Code that looks one up by a computed name may reach any."""
    return {
        name: value
        for name, value in namespace.items()
        if inspect.isfunction(value) and value.__module__ == namespace.get("__name__") and name != "main"
    }


def _imported_by(code: CodeType, seen: set[str]) -> Iterator[CodeType]:
    """Yields the user's modules that a function imports when called. They count whole, and are compiled, not run."""
    folders = [os.path.dirname(code.co_filename), *sys.path]
    for name in _imports(code):
        file = _module_file(name, folders)
        if file.endswith(".py") and file not in seen and _is_users_file(file):
            seen.add(file)
            module = _compiled(file)
            yield module
            yield from _imported_by(module, seen)


def _module_file(name: str, folders: list[str]) -> str:
    """Finds a module's file without importing it or its packages. Returns "" if it has none."""
    top, _, rest = name.partition(".")
    spec = PathFinder.find_spec(top, folders)
    if spec is None:
        return ""
    return _module_file(rest, list(spec.submodule_search_locations or ())) if rest else spec.origin or ""


def _steps(code: CodeType) -> list[dis.Instruction]:
    """Returns the instructions of the code, and then those of the functions that are nested in it."""
    return [step for inner in _code_objects(code) for step in dis.get_instructions(inner)]


def _imports(code: CodeType) -> Iterator[str]:
    """Yields the imported names. In `from a import b`, `a.b` may be a module too."""
    package = ""
    for step in _steps(code):
        if step.opname == "IMPORT_NAME":
            package = step.argval
            yield package
        elif step.opname == "IMPORT_FROM":
            yield f"{package}.{step.argval}".lstrip(".")


def _compiled(file: str) -> CodeType:
    try:
        return compile(Path(file).read_bytes(), file, "exec", optimize=2)
    except (OSError, SyntaxError, ValueError):  # the call that imports it will say so
        return compile("", file, "exec")


def _class(kind: type) -> tuple[str, Members]:
    if not _is_users_class(kind):
        return kind.__name__, []
    members = [
        (name, value)
        for name, value in vars(kind).items()
        if not name.startswith(("__", "_abc_")) or (inspect.isfunction(value) and name != "__annotate_func__")
    ]
    return "class", [*members, *(("", base) for base in kind.__bases__)]


def _object(value: Any, is_root: bool) -> tuple[str, Members]:
    kind = type(value)
    if kind.__name__ in ("ndarray", "Tensor"):
        is_dense = str(getattr(value, "layout", "strided")).endswith("strided") and not getattr(value, "is_meta", False)
        is_small = 0 < math.prod(value.shape) <= LARGEST_ARRAY
        return repr(value.tolist() if is_small and is_dense else tuple(value.shape)), []
    if kind.__name__ in ("Series", "DataFrame") and kind.__module__.startswith("pandas"):
        return value.to_csv() if value.size <= LARGEST_ARRAY else repr(value.shape), []
    if inspect.isbuiltin(value):  # as `PATTERN.search` or `TEXT.format`
        is_of_data = isinstance(value.__self__, str | re.Pattern | dict | set | frozenset | list | tuple)
        return value.__name__, [("", value.__self__)] if is_of_data else []
    attributes = dict(getattr(value, "__dict__", {}))
    if _is_users_class(kind) or kind.__name__ == "Namespace" or kind is SimpleNamespace:
        slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ()) if name[:2] != "__"}
        return "object", [("", kind), *attributes.items(), *slots.items()]
    if "__wrapped__" in attributes:  # as of a cached function
        return kind.__name__, [("", attributes["__wrapped__"])]
    # What else a library's object holds, such as a client's address, may differ between processes.
    is_configured = is_root or kind.__module__.partition(".")[0] == "reward_models"
    scalars = [item for item in attributes.items() if is_configured and _describe_scalar(*item) is not None]
    functions = [(name, inner) for name, inner in attributes.items() if _is_users_function(inner)]
    return kind.__name__, scalars + functions


def _is_users_function(value: Any) -> bool:
    return inspect.isfunction(value) and _is_users_file(value.__code__.co_filename)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ == "builtins":  # its source was run without becoming a module
        return any(map(_is_users_function, vars(kind).values()))
    return _is_users_module(module)


def _is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return module.__name__ == "__main__" or bool(file and _is_users_file(file))


def _is_users_file(file: str) -> bool:
    """Whether the file is outside every library. A notebook's cell and an executed string are the user's too."""
    path = Path(file).resolve()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or file.startswith("<frozen")
    return not is_installed and not any(map(path.is_relative_to, LIBRARY_FOLDERS))
