"""This runs a user's file so that it imports its own neighbours, as it would if it were the only script.

Python has one module for each name, so of two files' `utils.py` the first would serve both. Here the file and its
neighbours get an `__import__` of their own. A neighbour keeps its plain name where that means the same file to
everyone, and is otherwise imported inside a package that stands for its folder.
"""

import builtins
import hashlib
import importlib.util
import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

NEVER_SHADOWED = sys.stdlib_module_names | {"rlhf"}  # a neighbour with one of these names never shadows that module


def run_file(path: Path) -> ModuleType:
    """Runs the file afresh each time, so that a second run in a notebook sees an edit."""
    make_importable(path.parent)
    folder = _folder(path.parent)
    folder.forget_if_edited()
    name = f"_spec_{_digest(path)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    folder.run(module, path.read_bytes())
    return module


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _digest(path: Path) -> str:
    return hashlib.sha256(bytes(path)).hexdigest()[:8]


class _Folder:
    """The import state of one folder that holds a user's file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._package = f"_beside_{_digest(path)}"
        self._prefixes: dict[str, str] = {}  # for each name that has been imported here, the package's prefix or ""
        self.sources: dict[str, tuple[Path, bytes]] = {}  # of the neighbours that have run, by their modules' names
        self._builtins = vars(builtins) | {"__import__": self._import}

    def run(self, module: ModuleType, source: bytes) -> None:
        vars(module)["__builtins__"] = self._builtins
        exec(compile(source, str(module.__file__), "exec"), vars(module))

    def forget_if_edited(self) -> None:
        """If one neighbour was edited, unloads them all, since any may hold something from that one."""
        self._prefixes.clear()
        importlib.invalidate_caches()
        if any(not path.is_file() or path.read_bytes() != source for path, source in self.sources.values()):
            for name in (*self.sources, self._package):
                sys.modules.pop(name, None)
            self.sources.clear()

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        # A file that is named after the library that it wraps means that library.
        is_own_name = Path((globals or {}).get("__file__", "")) == self._path / f"{top}.py"
        prefix = "" if level or is_own_name else self._prefix(top)
        if not prefix:
            return builtins.__import__(name, globals, locals, fromlist, level)
        package = sys.modules.setdefault(self._package, ModuleType(self._package))
        package.__path__ = [str(self._path)]
        _OWNERS[self._package] = self
        module = builtins.__import__(prefix + name, globals, locals, fromlist)
        return module if fromlist else sys.modules[prefix + top]

    def _prefix(self, name: str) -> str:
        if name not in self._prefixes:
            self._prefixes[name] = f"{self._package}." if self._is_shadowed(name) else ""
        return self._prefixes[name]

    def _is_shadowed(self, name: str) -> bool:
        """Whether a neighbour has this name, and a plain import would give something else."""
        neighbour = None if name in NEVER_SHADOWED else PathFinder.find_spec(name, [str(self._path)])
        if neighbour is None:
            return False
        plain_import = (
            getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
        )
        if plain_import and _location(plain_import) == _location(neighbour):
            if name not in sys.modules:
                _OWNERS[name] = self
            return False
        # A folder without an __init__.py, such as one of data, shadows no real package.
        return neighbour.has_location or not (plain_import and plain_import.has_location)


def _location(spec: ModuleSpec) -> Path:
    return Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")).resolve()


_OWNERS: dict[str, _Folder] = {}  # by the top-level names that are a folder's neighbours


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        folder = _OWNERS[self.name.partition(".")[0]]
        source = Path(self.path).read_bytes()
        folder.sources[self.name] = (Path(self.path), source)
        folder.run(module, source)


class _Finder:
    """Hands a folder's `__import__` on to its neighbours, and to the modules inside those."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in _OWNERS else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


_FINDER = _Finder()


@cache
def _folder(path: Path) -> _Folder:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    return _Folder(path)
