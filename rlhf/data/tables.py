"""Reads the rows of CSV, TSV and Excel files. Every cell is text, and the names of the columns are in lower case."""

import csv
import datetime
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlhf.data import files
from rlhf.data.cells import ErrorCell
from rlhf.data.rows import NoPromptColumn, Reading, Rows, origin
from rlhf.data.threads import find_message_columns
from rlhf.errors import UsageError, brief, suggestion
from rlhf.utils.columns import plain_name

log = logging.getLogger(__name__)

HEADER_WITHIN = 30  # the header is looked for in this many rows
TOTALS = "the totals under the table"
# No text holds the last of these, so it reads each line as one cell.
DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", "\x1f": "one column"}
WORD_FOR_TOTAL = re.compile(r"\s*(?:grand total|totale?s?|sum|summe|gesamt):?\s*", re.IGNORECASE)
SUMS = re.compile(WORD_FOR_TOTAL.pattern + r"[-+$€£]*\d[-+$€£%\d\s.,]*", re.IGNORECASE)  # matches a row's cells, joined

Record = tuple[int, Sequence[str]]  # a row's number and its cells


def read_delimited(path: Path, reading: Reading) -> Rows:
    """Reads a CSV or TSV file with whichever delimiter gives the best header."""
    encoding = reading.encoding
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_ROW_CHARACTERS))

    def records(delimiter: str, counts: Reading, is_spaced: bool = False) -> Iterator[Record]:
        return _csv_records(files.lines(path, encoding), delimiter, is_spaced, path, counts)

    @cache
    def header(delimiter: str) -> Sequence[str]:
        first: list[Record] = []
        with suppress(UsageError):
            first.extend(islice(records(delimiter, Reading()), HEADER_WITHIN))
        return first[_header_index(first, reading)][1] if first else []

    def score(delimiter: str) -> tuple[bool, int, bool]:
        """Ranks a delimiter. On a tie the file is one column, since a header of one name lets its rows hold commas."""
        return _is_header(_names(header(delimiter)), reading), len(header(delimiter)), delimiter == "\x1f"

    delimiter = max(DELIMITERS, key=score)
    is_spaced = {cell[:1] for cell in header(delimiter)[1:]} == {" "}  # as in "prompt, answer"
    reading.sources.append(f"{path}: a table in {encoding.removesuffix('-sig')}, with {DELIMITERS[delimiter]}")
    origin_format = f"{path}, line {{}}"
    return Rows(origin_format, _rows_under_header(records(delimiter, reading, is_spaced), origin_format, reading))


def _csv_records(
    lines: Iterator[str], delimiter: str, is_spaced: bool, path: Path, reading: Reading
) -> Iterator[Record]:
    """Parses the lines strictly, but recovers a single line whose only fault is quotes that were not doubled."""
    last_line = ""
    reader = csv.reader(
        (last_line := line for line in lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    while True:
        start = reader.line_num + 1
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > start or last_line.count('"') % 2 or "expected after" not in str(error):
                raise UsageError(
                    f"{path}, line {start}: a cell begins with a quote and does not end with one ({error}). "
                    'Put such a cell in quotes, and write each quote in it as "".'
                ) from None
            reading.changed["had quotes that were not doubled, which were kept as text"] += 1
            yield start, _with_stray_quotes(last_line.removesuffix("\n"), re.escape(delimiter))


def _with_stray_quotes(line: str, delimiter: str) -> list[str]:
    """Splits a line into cells. A cell is quoted only if it also ends with a quote, and its inner quotes are paired."""
    cell = rf'(?:"((?:[^"]|"[^"]*")*?)"|([^{delimiter}]*))(?:{delimiter}|$)'
    return [plain or quoted.replace('""', '"') for quoted, plain in re.findall(cell, line)]


def read_excel(path: Path, reading: Reading, sheet_name: str | None) -> Rows:
    import openpyxl

    @contextmanager
    def workbook(data_only: bool) -> Iterator[Any]:
        with (
            files.opened(path) as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only)) as book,
        ):
            yield book

    def records() -> Iterator[Record]:
        try:
            with warnings.catch_warnings(action="ignore"), workbook(True) as book, workbook(False) as formulas:
                sheet = _pick_sheet(book, sheet_name, path, reading)
                reading.sources.append(f"{path}: the Excel sheet '{sheet.title}'")
                yield from _checked_cells(sheet, formulas[sheet.title], path)
        except UsageError:
            raise
        except Exception as error:  # openpyxl raises many kinds
            raise UsageError(f"Cannot read '{path}' as an Excel file ({brief(error)}). Save it as .xlsx.") from None

    origin_format = f"{path}, row {{}}"
    return Rows(origin_format, _rows_under_header(records(), origin_format, reading))


def _pick_sheet(book: Any, name: str | None, path: Path, reading: Reading) -> Any:
    """The named sheet, or else the only one with a header, or else the first."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None and name not in sheets:
        raise UsageError(f"'{path}' has no sheet '{name}'.{suggestion(name, sheets)} Choose from {list(sheets)}.")
    titles = [name] if name else [title for title, sheet in sheets.items() if _has_header(sheet, reading)]
    if len(titles) > 1:
        raise UsageError(f"'{path}' has data in the sheets {titles}. Name one, as in '{path}#{titles[0]}'.")
    return sheets[titles[0]] if titles else book.worksheets[0]


def _has_header(sheet: Any, reading: Reading) -> bool:
    rows = (_names([_cell_text(cell) for cell in row]) for row in islice(_sheet_rows(sheet), HEADER_WITHIN))
    return sheet.sheet_state == "visible" and any(_is_header(names, reading) for names in rows)


def _sheet_rows(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut the sheet short
    yield from sheet.iter_rows()


def _checked_cells(sheet: Any, formulas: Any, path: Path) -> Iterator[Record]:
    """Yields the sheet's rows. A formula without a saved value only gives a warning, since its column may be unused."""
    has_warned = False
    for number, (row, sources) in enumerate(zip(_sheet_rows(sheet), _sheet_rows(formulas), strict=True), 1):
        for cell, source in zip(row, sources, strict=True):
            if source.data_type == "f" and cell.data_type == "n" and cell.value is None and not has_warned:
                has_warned = True
                log.warning(
                    f"{path}, cell {cell.coordinate}: a formula with no saved value is read as empty. "
                    "Save the file in Excel, or store the cell as text."
                )
        yield number, [_cell_text(cell) for cell in row]


def _cell_text(cell: Any) -> str:
    """The cell as Excel shows it. A number keeps the zeros that its format adds."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return ErrorCell(value)
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float) and (zeros := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format)):
        return f"{value:0{len(zeros[0])}.{len(zeros[1] or '')}f}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _filled_names(cells: Sequence[str]) -> list[str]:
    return list(filter(None, _names(cells)))


def _is_header(names: Sequence[str], reading: Reading) -> bool:
    """Whether the names include a prompt's column, or the columns of a table with one message in each row."""
    return any(map(reading.is_wanted, names)) or find_message_columns(names) is not None


def _header_index(first: Sequence[Record], reading: Reading) -> int:
    """Finds the header: the fullest row with a wanted name, or else the fullest row.

    A title above the table may be a wanted name too, but has fewer cells.
    """
    rows = [_filled_names(cells) for _, cells in first]
    return max(range(len(rows)), key=lambda index: (_is_header(rows[index], reading), len(rows[index])))


def _without_totals(records: Iterable[Record], reading: Reading) -> Iterator[Record]:
    """Drops a last row that sums up the columns: it has the word "Total", and otherwise only numbers."""
    totals = None
    for record in records:
        text = "".join(record[1])
        if totals and text.strip():  # they were not the last row after all
            yield totals
            totals = None
        if SUMS.fullmatch(text) and any(WORD_FOR_TOTAL.fullmatch(cell) for cell in record[1]):
            totals = record
        else:
            yield record
    reading.dropped[TOTALS] += 1 if totals else 0


def _rows_under_header(
    records: Iterable[Record], origin_format: str, reading: Reading
) -> Iterator[tuple[int, dict[str, str]]]:
    records = iter(records)
    first = list(islice(records, HEADER_WITHIN))
    if not first:
        return
    index = _header_index(first, reading)
    number, cells = first[index]
    names = _names(cells)
    filled = _filled_names(cells)
    where = origin(origin_format, number)
    if not _is_header(names, reading):
        raise NoPromptColumn(
            f"{where}: the header has no column for the prompt, only {filled!r:.300}. "
            "Name one 'prompt', or set prompt_column. A list of prompts without a header is a .txt file."
        )
    # A data row may hold a word such as "question". If no row above it is shorter, the real header may be the first.
    above = [_filled_names(cells) for _, cells in first[:index]]
    is_guessed = reading.is_wanted("prompt") and "prompt" not in map(plain_name, names)
    if is_guessed and above and min(map(len, above)) >= len(filled) > 1:
        raise UsageError(
            f"{where} could be the header, {names!r:.200}, and so could the first row, {above[0]!r:.200}. "
            "Set prompt_column."
        )
    for name in filled:
        if filled.count(name) > 1:
            raise UsageError(f"{where}: two columns are called '{name}'. Rename one.")
    reading.dropped["above the header"] += sum(map(any, above))
    width = max(position for position, name in enumerate(names, 1) if name)
    for number, cells in _without_totals(chain(first[index + 1 :], records), reading):
        if not any(map(str.strip, cells)):
            reading.dropped["empty"] += 1
        elif any(map(str.strip, cells[width:])):
            raise UsageError(
                f"{origin(origin_format, number)}: the row has more cells than the header, {names[:width]!r:.300}. "
                "Put quotes around a cell that holds the delimiter, or give each column a name."
            )
        elif width > 1 and _names(cells) == names:
            reading.dropped["the header again"] += 1
        else:
            yield number, {name: cell for name, cell in zip(names, chain(cells, [""] * width), strict=False) if name}
