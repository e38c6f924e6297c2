"""Telling whether the user's code is still what a checkpoint was trained with.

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
# A script may keep its length beside what its reward reads, and raise it to go on.
RUN_LENGTH = re.compile(r"((num|n|max|total)_?)?(iterations|epochs)", re.IGNORECASE)
LOOKS_UP_NAMES = {"getattr", "globals", "vars", "eval"}
LARGEST_ARRAY = 2**16  # elements. A larger one counts by its shape
MOST_NESTED_SETS = 2  # each member is digested by itself, and may lead back to its set
VIEWS: Any = (type({}.keys()), type({}.values()), type({}.items()))
GAMES_SECRET = re.compile(r"[^\W\d_]{1,16}|\d{1,5}")  # a word or a number to guess is no key
TEMPORARY = re.compile(r"(.*)[a-z0-9_]{8}(\.\w+)?")  # as tempfile names a file, after its prefix
TIME_STAMP = re.compile(r"(?<!\d)(?:(2\d{3}[-_]?\d\d[-_]?\d\d[-_T ]?\d\d[-_:]?\d\d)[-_:.\d]*|(\d{10})(?!\d)[.\d]*)")
OF_A_TIMER = re.compile(r".*(start|beg[aiu]n|time|last).*|_?t0?", re.IGNORECASE)

_before_running: dict[str, str] = {}  # the digest that a run has left → the one that it began with


class CodeFingerprint:
    """A function, class or object, as it is when a run begins."""

    def __init__(self, value: Any) -> None:
        self._value = value
        digest = _digest(value)
        self.digest = _before_running.get(digest, digest)

    def run_has_ended(self) -> None:
        """A cache that the run has filled, or a counter, is no edit when the same process goes on with the run."""
        if (digest := _digest(self._value)) != self.digest:
            _before_running[digest] = self.digest


def _digest(root: Any, sets_around: int = 0) -> str:
    digest, pending = hashlib.sha256(), [("", root)]
    seen: dict[int, Any] = {}  # it holds each object, so that no id is used twice
    while pending:
        name, value = pending.pop()
        if RUN_LENGTH.fullmatch(name) and isinstance(value, int | float):
            continue
        description = _plain(name, value)
        if description is None and id(value) not in seen:
            seen[id(value)] = value
            description, parts = _parts(value, value is root, sets_around)
            pending += parts
            pending += _beside_its_items(value)
        digest.update(f"{name}={description}\0".encode(errors="replace"))
    return PREFIX + digest.hexdigest()[:16]


def _plain(name: str, value: Any) -> str | None:
    """None for a value that has parts. A file may move, and a key be replaced."""
    if _is_path(value):
        return _without_time_stamps(_lasting_name(PurePath(value)))
    if isinstance(value, str):
        return _without_keys(name, _without_time_stamps(value))
    if isinstance(value, int | float) and _is_clock_reading(name, value):
        return "now"
    if isinstance(value, list | tuple | dict) and holds_secrets(name) and _are_texts(value):
        return repr(_without_keys(name, value))
    if isinstance(value, re.Pattern):
        return f"{value.pattern!r} {value.flags}"
    if isinstance(value, Enum):
        return None if _is_users_class(type(value)) else repr(value)
    if isinstance(value, Number | timedelta):
        return str(value)
    return repr(value) if value is None or isinstance(value, bytes | range) else None


def _is_path(value: Any) -> bool:
    """Whether it exists plays no part, since the run itself may make it."""
    if isinstance(value, str) and os.path.isabs(value) and "\n" not in value:
        parts = PurePath(value).parts
        return len(parts) > 2 and os.path.isdir(PurePath(*parts[:2]))
    return isinstance(value, PurePath)


def _lasting_name(path: PurePath) -> str:
    found = TEMPORARY.fullmatch(path.name)
    is_temporary = found and (found[1] == tempfile.gettempprefix() or str(path.parent) == tempfile.gettempdir())
    return "temporary" if is_temporary else path.name


@cache
def _process_began() -> float:
    return psutil.Process().create_time() - 2  # the system rounds it


def _is_clock_reading(name: str, number: float) -> bool:
    """One that this process has taken, as a script does to log how long it has run."""
    began, now = _process_began(), time.time()
    if isinstance(number, float) and OF_A_TIMER.fullmatch(name) and round(number, 4) != number:
        number = number if number >= began else number + now - time.monotonic()
    return began <= number <= now


def _without_time_stamps(text: str) -> str:
    """Those that this process has made, as for the name of a log."""

    def replaced(found: re.Match[str]) -> str:
        if found[2]:
            return "now" if _is_clock_reading("", int(found[2])) else found[0]
        minute = re.sub(r"\D", "", found[1])
        for zone in (time.localtime, time.gmtime):
            first, last = (time.strftime("%Y%m%d%H%M", zone(moment)) for moment in (_process_began(), time.time()))
            if first <= minute <= last:
                return "now"
        return found[0]

    return TIME_STAMP.sub(replaced, text)


def _without_keys(name: str, value: Any) -> Any:
    texts = [value] if isinstance(value, str) else value.values() if isinstance(value, dict) else value
    is_of_a_game = "secret" in name.lower() and all(map(GAMES_SECRET.fullmatch, texts))
    if is_of_a_game:
        return value
    if isinstance(value, str) and not holds_secrets(name) and not is_a_key(name, value):  # data, such as a digest
        return without_given_secrets(masked(value, name))
    return masked(value, name, is_users_own=True)


def _are_texts(values: Iterable[Any]) -> bool:
    return all(isinstance(value, str) for value in (values.values() if isinstance(values, dict) else values))


Members = Iterable[tuple[str, Any]]


def _parts(value: Any, is_root: bool, sets_around: int) -> tuple[str, Members]:
    """What it is, and by name what it holds."""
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
        return "set", [("", digest) for digest in sorted(_member(item, sets_around + 1) for item in value)]
    if isinstance(value, Template):
        return "template", [("", value.template)]
    if isinstance(value, dict | MappingProxyType):
        return "dict", [part for key, item in value.items() for part in _entry(key, item)]
    return _object(value, is_root)


def _member(item: Any, sets_around: int) -> str:
    return _plain("", item) or (_digest(item, sets_around) if sets_around <= MOST_NESTED_SETS else "")


def _beside_its_items(value: Any) -> Members:
    """A collection may have a default, or be of the user's own class."""
    if isinstance(value, defaultdict):
        yield "", value.default_factory
    if isinstance(value, list | tuple | dict | set | frozenset) and _is_users_class(type(value)):
        yield "", type(value)
        yield from getattr(value, "__dict__", {}).items()


def _entry(key: Any, item: Any) -> Members:
    return [(key, item)] if isinstance(key, str) else [("", key), ("", item)]


def _instructions(code: CodeType) -> tuple[str, Members]:
    """Constants stand where they are used, so a docstring, which is never used, does not count."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    constants = [step.argval for step in steps if step.opname in ("LOAD_CONST", "RETURN_CONST")]
    constants += [code.co_consts[step.arg or 0] for step in steps if step.opname == "KW_NAMES"]
    names = [step.opname if step.opcode in dis.hasconst else f"{step.opname} {step.argval}" for step in steps]
    return " ".join(names), [("", constant) for constant in constants]


def _function(function: FunctionType) -> tuple[str, Members]:
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    bound = {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
    if not _is_users_file(code.co_filename):  # its closure holds a factory's arguments, or a decorated function
        arguments = [(name, value) for name, value in bound.items() if callable(value) or _plain(name, value)]
        return function.__name__, [*arguments, ("", getattr(function, "registry", None))]  # singledispatch's
    steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
    names = dict.fromkeys(name for inner in _nested(code) for name in inner.co_names)
    used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    reached = {name: function.__globals__[name] for name in names if name in used and name in function.__globals__}
    if "globals" in names:
        reached |= _definitions(function.__globals__)
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    parts = [("", code), *defaults, *(function.__kwdefaults__ or {}).items()]
    parts += [part for name, value in (bound | reached).items() for part in _read_of(name, value, steps)]
    parts += vars(function).items()
    parts += _attributes_of_modules([*bound.values(), *reached.values()], names)
    parts += [("", imported) for imported in _imported_by(code, set())]
    return "function", [(name, value) for name, value in parts if not _is_folder_of(code, value)]


def _read_of(name: str, value: Any, steps: list[dis.Instruction]) -> Members:
    """Of a script's settings, only the fields that it reads, as in `args.weight` and `SETTINGS["weight"]`."""
    is_record = _is_users_class(type(value)) or type(value).__name__ in ("Namespace", "SimpleNamespace")
    fields = value if type(value) is dict else getattr(value, "__dict__", {}) if is_record else {}
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    read = {}
    for load, first, second in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
        if load.argval == name and load.opname.endswith(("_GLOBAL", "_NAME", "DEREF", "_GLOBALS")):
            is_item = (first.opname, second.opname) == ("LOAD_CONST", "BINARY_SUBSCR")
            is_field = is_item if type(value) is dict else first.opname == "LOAD_ATTR"
            if not is_field or not isinstance(first.argval, str) or first.argval not in fields:
                return [(name, value)]
            read[first.argval] = fields[first.argval]
    return read.items() if read and not holds_secrets(name) else [(name, value)]


def _is_folder_of(code: CodeType, value: Any) -> bool:
    """As `Path(__file__).parent` is. The project may move to a folder of another name."""
    return _is_path(value) and PurePath(value) in Path(code.co_filename).resolve().parents


def _is_filled(cell: Any) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _attributes_of_modules(values: list[Any], names: Mapping[str, None]) -> Members:
    """Of the user's modules among these values, as `helper.points` and `package.helper.points`."""
    modules = [value for value in values if isinstance(value, ModuleType)]
    parts: list[tuple[str, Any]] = []
    for module in modules:  # it grows by the submodules that are found
        if _is_users_module(module):
            found = {name: vars(module)[name] for name in names if name in vars(module)}
            found |= _definitions(vars(module)) if LOOKS_UP_NAMES & names.keys() else {}
            modules += [value for value in found.values() if isinstance(value, ModuleType) and value not in modules]
            parts += found.items()
    return parts


def _definitions(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """For code that picks a function by a name which it computes."""
    own = namespace.get("__name__")
    functions = {name: value for name, value in namespace.items() if inspect.isfunction(value)}
    return {name: value for name, value in functions.items() if value.__module__ == own and name != "main"}


def _imported_by(code: CodeType, seen: set[str]) -> Iterator[CodeType]:
    """The user's modules that a function imports only when it is called. They count whole, and are not run."""
    folders = [os.path.dirname(code.co_filename), *sys.path]
    for inner in _nested(code):
        for name in _imports(inner):
            places, file = folders, None
            for part in name.split("."):
                if (spec := PathFinder.find_spec(part, places)) is None:
                    file = None
                    break
                places, file = list(spec.submodule_search_locations or ()), spec.origin
            if file and file.endswith(".py") and file not in seen and _is_users_file(file):
                seen.add(file)
                yield (module := _compiled(file))
                yield from _imported_by(module, seen)


def _imports(code: CodeType) -> Iterator[str]:
    """What `from a import b` names may be a module too."""
    package = ""
    for step in dis.get_instructions(code):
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
    plain = [(name, inner) for name, inner in attributes.items() if is_configured and _plain(name, inner) is not None]
    functions = [(name, inner) for name, inner in attributes.items() if inspect.isfunction(inner)]
    wrapped = [(name, inner) for name, inner in functions if _is_users_file(inner.__code__.co_filename)]
    return kind.__name__, [*plain, *wrapped]


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ == "builtins":  # its source was run without becoming a module
        return any(_is_users_file(own.__code__.co_filename) for own in vars(kind).values() if inspect.isfunction(own))
    return _is_users_module(module)


def _is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return module.__name__ == "__main__" or bool(file and _is_users_file(file))


def _is_users_file(file: str) -> bool:
    """A notebook's cell and a string that was executed are the user's too."""
    path = Path(file).resolve()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or file.startswith("<frozen")
    return not is_installed and not any(map(path.is_relative_to, LIBRARY_FOLDERS))
