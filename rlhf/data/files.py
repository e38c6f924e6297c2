"""Opens a user's file and decodes its text, with error messages that say what to fix."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

from rlhf.config.data import UTF_8
from rlhf.errors import UsageError, brief, suggestion

MAX_ROW_CHARACTERS = 2**22  # characters


def missing(path: Path, role: str) -> UsageError:
    """The error for a file that does not exist. `role` is what messages call the file, such as "data file"."""
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    hint = suggestion(path.name, (sibling.name for sibling in siblings))
    return UsageError(f"The {role} '{path}' does not exist.{hint} Check the path; we are in {Path.cwd()}.")


@contextmanager
def opened(path: Path, role: str = "data file") -> Iterator[IO[bytes]]:
    """Opens the file for reading bytes, and decompresses it if it is a gzip file."""
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file
    except FileNotFoundError:
        raise missing(path, role) from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or brief(error)
        raise UsageError(f"Cannot read the {role} '{path}': {reason}. Give a whole, readable file.") from None


def read_text(path: Path, role: str) -> str:
    """Reads a settings file, or one of a run's own files. These are UTF-8 whatever the setting `encoding` says."""
    try:
        with opened(path, role) as file:
            return io.TextIOWrapper(file, UTF_8).read()
    except UnicodeError as error:
        raise UsageError(f"{path}, line {_line_of(error)}: this is not UTF-8 text. Save the file as UTF-8.") from None


def lines(path: Path, encoding: str, longest: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Yields the file's lines. Every kind of line ending reads as a newline.

    A Markdown code fence around the whole file, as a chat assistant writes one, reads as empty lines.
    """
    is_fenced = False
    number = 0
    try:
        with opened(path) as file:
            read_line = partial(io.TextIOWrapper(file, encoding).readline, longest + 1)
            for number, line in enumerate(iter(read_line, ""), 1):
                if len(line) > longest:
                    raise too_long(f"{path}, line {number}", longest)
                line = line.lstrip("\ufeff")  # concatenated files each keep their byte order mark
                if number == 1:
                    if "\0" in line:
                        raise _not_text(f"{path}, line 1", encoding)
                    is_fenced = bool(re.fullmatch(r"```\w*\n", line))
                yield "\n" if is_fenced and (number == 1 or line.rstrip() == "```") else line
    except UnicodeError as error:
        raise _not_text(f"{path}, line {number + _line_of(error)}", encoding) from None


def _line_of(error: UnicodeError) -> int:
    """The line of the error, counted within the chunk of bytes that was being decoded."""
    return 1 + (error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0)


def _not_text(origin: str, encoding: str) -> UsageError:
    return UsageError(
        f"{origin}: this is not {encoding.removesuffix('-sig').upper()} text. Set encoding to the one that the file "
        "was saved in, such as cp1252 (Windows in Western Europe), cp1250, gbk or utf-16. Or save it as UTF-8."
    )


def too_long(origin: str, longest: int = MAX_ROW_CHARACTERS) -> UsageError:
    return UsageError(f"{origin}: the row has over {longest:,} characters. Shorten it, or remove it.")
