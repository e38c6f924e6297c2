"""This reads YAML strictly, at a cost that grows only with the file's size."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rlhf.errors import UsageError

MAX_DEPTH = 50  # levels of lists and mappings
MOST_REPEATED = 1_000_000  # characters that aliases may add to a file
VALUE_SIZE = 10  # what a value counts for besides its text, since even an empty one takes time and memory


def read_yaml(path: Path) -> Any:
    """The file's value, or None if it is empty. Whatever is wrong with it is a UsageError."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read '{path}': {error.strerror}. Give a whole, readable file.") from None
    return parse_yaml(content, str(path))


def parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(content, _StrictLoader)
    except RecursionError:
        raise UsageError(f"{origin}: values are nested over {MAX_DEPTH} levels deep. Fix the YAML.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # a wrong !!tag raises the last three
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        raise UsageError(f"{where}: {getattr(error, 'problem', error)}. Fix the YAML.") from None


class _Extent(NamedTuple):
    """The size and the depth of a value, with its aliases expanded."""

    size: int
    depth: int


class _StrictLoader(yaml.SafeLoader):
    """Checks the document before any value is built, while an alias is still only a reference."""

    def construct_document(self, node: yaml.Node) -> Any:
        self._extents: dict[yaml.Node, _Extent | None] = {}  # None while the node is being measured
        self._repeated = 0
        self._measure(node)
        return super().construct_document(node)

    def _measure(self, node: yaml.Node) -> _Extent:
        if node in self._extents:
            return self._measure_alias(node)
        self._extents[node] = None
        if isinstance(node, yaml.ScalarNode):
            extent = _Extent(VALUE_SIZE + len(node.value), 0)
        else:
            parts = [self._measure(child) for child in _children(node)]
            size = VALUE_SIZE + sum(part.size for part in parts)
            extent = _Extent(size, 1 + max((part.depth for part in parts), default=0))
        if extent.depth > MAX_DEPTH:
            raise _yaml_error(f"values are nested over {MAX_DEPTH} levels deep", node)
        self._extents[node] = extent
        return extent

    def _measure_alias(self, node: yaml.Node) -> _Extent:
        extent = self._extents[node]
        if extent is None:
            raise _yaml_error("this value holds an alias of itself", node)
        self._repeated += extent.size
        if self._repeated > MOST_REPEATED:
            raise _yaml_error(f"aliases repeat over {MOST_REPEATED:,} characters", node)
        return extent


def _children(node: yaml.Node) -> list[yaml.Node]:
    """Refuses a repeated key, since YAML would let the second of two `kl:` blocks silently erase the first."""
    if isinstance(node, yaml.SequenceNode):
        return node.value
    seen: set[str] = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise _yaml_error(f"'{key.value}' appears twice", key)
            seen.add(key.value)
    return [child for pair in node.value for child in pair]


def _yaml_error(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
