"""A user's file → text."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, cast

from rlhf.errors import UsageError, brief, suggestion

LONGEST_ROW = 2**22  # characters
MARKS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
CHUNK = 2**20


def missing(path: Path, role: str) -> UsageError:
    hint = suggestion(path.name, (sibling.name for sibling in (path.parent.iterdir() if path.parent.is_dir() else ())))
    return UsageError(f"The {role} '{path}' does not exist.{hint} Check the path; we are in {Path.cwd()}.")


@contextmanager
def opened(path: Path, role: str) -> Iterator[IO[bytes]]:
    """Its bytes, unpacked if it is a gzip file."""
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file
    except FileNotFoundError:
        raise missing(path, role) from None
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or brief(error)
        raise UsageError(f"Cannot read the {role} '{path}': {why}. Give a whole, readable file.") from None


def encoding_of(path: Path, role: str) -> str:
    """UTF-8, unless a byte order mark says otherwise, or the text is plainly what Windows saves in Western Europe."""
    with opened(path, role) as file:
        start = file.read(4)
        if marked := next((name for mark, name in MARKS.items() if start.startswith(mark)), None):
            return marked
        if start[:2].count(0) == 1:
            return "utf-16-be" if start[0] == 0 else "utf-16-le"
        file.seek(0)
        decoder, line, first_bad, western = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 1, None, True
        for chunk in chain(iter(partial(file.read, CHUNK), b""), [b""]):
            text = decoder.decode(chunk, final=not chunk)
            if not text.isascii():
                bad = re.search("[\udc80-\udcff]", text)
                first_bad = first_bad or (bad and line + text.count("\n", 0, bad.start()))
                # Some UTF-8 beside the stray bytes, or whole words of them, mean another encoding or a mixture.
                western = western and not re.search("[^\0-\x7f\udc80-\udcff]|[\udcc0-\udcff]{4}", text)
            line += text.count("\n")
    if first_bad and not western:
        raise UsageError(f"{path}, line {first_bad}: this is not UTF-8 text. Save the file as UTF-8.")
    return "cp1252" if first_bad else "utf-8-sig"


@contextmanager
def as_text(path: Path, role: str, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line ending reads as a newline."""
    try:
        with opened(path, role) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError as error:
        raise UsageError(f"{path} is not text in UTF-8 or {encoding} ({brief(error)}). Save it as UTF-8.") from None


def read_text(path: Path, role: str) -> str:
    with as_text(path, role, encoding_of(path, role)) as file:
        return file.read()


def lines(file: IO[str], path: Path, longest: int = LONGEST_ROW) -> Iterator[str]:
    """A Markdown fence around them all, as a chat assistant writes it, reads as empty lines."""
    is_fenced = False
    for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
        if len(line) > longest:
            raise too_long(f"{path}, line {number}", longest)
        line = line.lstrip("\ufeff")  # joined files keep their marks
        is_fenced = is_fenced or (number == 1 and bool(re.fullmatch(r"```\w*\n", line)))
        yield "\n" if is_fenced and (number == 1 or line.rstrip() == "```") else line


def too_long(origin: str, longest: int = LONGEST_ROW) -> UsageError:
    return UsageError(f"{origin}: the row has over {longest:,} characters. Shorten it, or remove it.")
