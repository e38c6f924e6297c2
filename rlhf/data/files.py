"""Reading users' files."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhf.errors import UsageError, suggestion


def read_text(path: Path, role: str) -> str:
    """A text file in UTF-8, or in UTF-16 with its byte order mark, as Windows saves it."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        siblings = path.parent.iterdir() if path.parent.is_dir() else ()
        hint = suggestion(path.name, (sibling.name for sibling in siblings))
        raise UsageError(f"The {role} '{path}' does not exist.{hint} Check the path; we are in {Path.cwd()}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read the {role} '{path}': {error.strerror}. Give a readable file.") from None
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row, with the place where it stands."""
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    lines = read_text(path, "prompt file").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        origin = f"{path}, line {number}"
        if line.strip():
            try:
                yield origin, json.loads(line.lstrip("\ufeff"))  # joined files keep their marks
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    f"{origin}: this is not JSON ({getattr(error, 'msg', error)}). "
                    'A prompt file has one object on each line, such as {"prompt": "Once upon a time"}.'
                ) from None
