"""Detects a file's format and reads its rows: JSON, JSON Lines, text and Parquet here, and tables in `tables`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhf.config.data import UTF_8
from rlhf.data import files
from rlhf.data.rows import Reading, Rows
from rlhf.data.tables import read_delimited, read_excel
from rlhf.errors import UsageError, brief
from rlhf.storage.run_files import is_stored_data
from rlhf.utils.columns import plain_name

DEEPEST_ROW = 32  # levels of nested lists and objects
LARGEST_JSON = 2**29  # characters: unlike JSON Lines, it is read whole
COMMENT = ("#", "//")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xlsm")


def suffix(path: Path) -> str:
    """The suffix that gives the format, in lower case and without any ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, reading: Reading, sheet: str | None = None) -> Rows:
    with files.opened(path) as file:
        magic = file.read(4)
    # A binary format is known by its first bytes, whatever the file is called.
    kind = {b"PAR1": ".parquet", b"PK\x03\x04": ".xlsx"}.get(magic, suffix(path))
    if kind in (".xlsx", ".xlsm"):
        return read_excel(path, reading, sheet)
    if sheet:
        raise UsageError(f"'{path}' is one file, with no sheet or split '{sheet}'. Leave out '#{sheet}'.")
    if kind in (".csv", ".tsv"):
        return read_delimited(path, reading)
    if kind == ".parquet":
        reading.sources.append(f"{path}: Parquet")
        return Rows(f"{path}, row {{}}", enumerate(_read_parquet(path), 1), is_from_arrow=True)
    if magic == b"\xd0\xcf\x11\xe0" or magic[:1] == b"\x80":
        raise UsageError(f"'{path}' is an old or locked Excel file, or a pickle. Save it as one of {SUFFIXES}.")
    encoding = UTF_8 if is_stored_data(path) else reading.encoding
    is_json = kind != ".txt"
    if is_json and _is_one_document(path, encoding, kind):
        name = "JSON"
        rows = Rows(f"{path}, item {{}}", enumerate(_read_document(path, encoding, reading), 1))
    else:
        name = "JSON Lines" if is_json else "text, a prompt on each line"
        rows = Rows(f"{path}, line {{}}", _read_lines(path, encoding, is_json, reading))
    reading.sources.append(f"{path}: {name}, in {encoding.removesuffix('-sig')}")
    return rows


def _read_lines(path: Path, encoding: str, as_json: bool, reading: Reading) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(files.lines(path, encoding), 1):
        if line.isspace() or not line:
            reading.dropped["empty"] += 1
        elif not as_json:
            yield number, line.rstrip()
        elif line.startswith(COMMENT):
            reading.dropped["a comment"] += 1
        else:
            row = _parse_json(line, path, number)
            if line.count("[") + line.count("{") > DEEPEST_ROW:  # counting is cheaper than walking every row
                _check_size(row, f"{path}, line {number}")
            yield number, row


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(f"{path}, line {line}") from None
    except ValueError as error:
        line += min(getattr(error, "lineno", 1) - 1, text.rstrip().count("\n"))
        raise UsageError(
            f"{path}, line {line}: this is not JSON ({getattr(error, 'msg', error)}). Give a list of rows, or one on "
            'each line, such as {"prompt": "Once upon a time"}. '
            f"For another format, end the file's name with one of {' '.join(SUFFIXES)}."
        ) from None


def _is_one_document(path: Path, encoding: str, kind: str) -> bool:
    """Tells one JSON document from JSON Lines by the first two lines, since people use either suffix for either."""
    lines = files.lines(path, encoding, LARGEST_JSON if kind == ".json" else files.MAX_ROW_CHARACTERS)
    filled = (line for line in lines if line.strip() and not line.startswith(COMMENT))
    first = next(filled, "").strip()
    second = next(filled, None)
    try:
        row = json.loads(first or "0")
    except (ValueError, RecursionError):
        return first[:1] == "[" or first == "{" or (first[:1] == "{" and kind == ".json")
    if second is not None:
        return False
    if kind == ".json":
        return isinstance(row, list | dict)
    # A single line with a list of messages is one conversation, and not a list of rows.
    return isinstance(row, list) and not all("role" in str(item) for item in row)


def _read_document(path: Path, encoding: str, reading: Reading) -> Iterator[Any]:
    pieces = []
    size = 0
    for line in files.lines(path, encoding, LARGEST_JSON):
        pieces.append("\n" if line.startswith(COMMENT) else line)
        size += len(line)
        if size > LARGEST_JSON:
            raise UsageError(f"'{path}' is a JSON document of over {LARGEST_JSON:,} characters. Use JSON Lines.")
    rows = _parse_json("".join(pieces), path, 1)
    if isinstance(rows, dict):
        rows = _rows_in(rows, path, reading)
    for number, row in enumerate(rows, 1):
        _check_size(row, f"{path}, item {number}")
        yield row


def _rows_in(document: dict[str, Any], path: Path, reading: Reading) -> list[Any]:
    """The rows of a JSON object, which is one row, or has a list for each column, or has its rows under a key."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    wanted = [key for key in document if reading.is_wanted(key)]
    if wanted and all(key in lists and isinstance(lists[key][0], str) for key in wanted):  # a list for each column
        if len(set(map(len, lists.values()))) == 1:
            return rows_of_columns(lists)
    elif wanted and not (list(map(plain_name, wanted)) == ["prompts"] and wanted[0] in lists):
        return [document]
    if len(lists) > 1:
        raise UsageError(f"'{path}' has lists under the keys {list(lists)}. Keep the one with the rows.")
    return next(iter(lists.values()), [document])


def rows_of_columns(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _check_size(row: Any, origin: str) -> None:
    """Refuses a row that is too long or too deeply nested.

    It goes level by level, so that it cannot overflow the stack.
    """
    level = [row]
    characters = 0
    for _ in range(DEEPEST_ROW + 1):
        characters += sum(len(value) for value in level if isinstance(value, str))
        if characters > files.MAX_ROW_CHARACTERS:
            raise files.too_long(origin)
        containers = (value for value in level if isinstance(value, dict | list))
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
        if not level:
            return
    raise _too_deep(origin)


def _too_deep(origin: str) -> UsageError:
    return UsageError(f"{origin}: the row is nested over {DEEPEST_ROW} levels deep. Flatten it, or remove it.")


def _read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with files.opened(path) as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(4096):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UsageError(f"Cannot read '{path}' as Parquet ({brief(error)}). Download or save it again.") from None
