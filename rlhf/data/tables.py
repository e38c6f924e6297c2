"""CSV, TSV and Excel → rows. Every cell is text, and the names of the columns are in lower case."""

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
from rlhf.data.rows import Reading, Rows, origin
from rlhf.data.threads import layout_of
from rlhf.errors import UsageError, brief, suggestion
from rlhf.utils.columns import plain_name

log = logging.getLogger(__name__)

ROLE = "data file"
HEADER_WITHIN = 30  # rows
TOTALS = "the totals under the table"
DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", "\x1f": "one column"}
WORD_FOR_TOTAL = re.compile(r"\s*(?:grand total|totale?s?|sum|summe|gesamt):?\s*", re.IGNORECASE)
SUMS = re.compile(WORD_FOR_TOTAL.pattern + r"[-+$€£]*\d[-+$€£%\d\s.,]*", re.IGNORECASE)  # the cells, joined

Record = tuple[int, Sequence[str]]  # its number, and its cells


def read_delimited(path: Path, reading: Reading) -> Rows:
    encoding = reading.encoding
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_ROW))

    def records(delimiter: str, account: Reading, is_spaced: bool = False) -> Iterator[Record]:
        return _split(files.lines(path, encoding), delimiter, is_spaced, path, account)

    @cache
    def header(delimiter: str) -> Sequence[str]:
        first: list[Record] = []
        with suppress(UsageError):
            first.extend(islice(records(delimiter, Reading()), HEADER_WITHIN))
        return first[_header(first, reading)][1] if first else []

    def merit(delimiter: str) -> tuple[bool, int, bool]:
        """A header of one name has no delimiter, so its rows may hold commas."""
        return _is_header(_names(header(delimiter)), reading), len(header(delimiter)), delimiter == "\x1f"

    delimiter = max(DELIMITERS, key=merit)
    is_spaced = {cell[:1] for cell in header(delimiter)[1:]} == {" "}  # as in "prompt, answer"
    reading.sources.append(f"{path}: a table in {encoding.removesuffix('-sig')}, with {DELIMITERS[delimiter]}")
    place = f"{path}, line {{}}"
    return Rows(place, _under_the_header(records(delimiter, reading, is_spaced), place, reading))


def _split(lines: Iterator[str], delimiter: str, is_spaced: bool, path: Path, reading: Reading) -> Iterator[Record]:
    last = ""
    reader = csv.reader((last := line for line in lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        start = reader.line_num + 1
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > start or last.count('"') % 2 or "expected after" not in str(error):
                raise UsageError(
                    f"{path}, line {start}: a cell begins with a quote and does not end with one ({error}). "
                    'Put such a cell in quotes, and write each quote in it as "".'
                ) from None
            reading.changed["had quotes that were not doubled, which were kept as text"] += 1
            yield start, _with_stray_quotes(last.removesuffix("\n"), re.escape(delimiter))


def _with_stray_quotes(line: str, delimiter: str) -> list[str]:
    """A cell is in quotes only if it also ends with one, and the quotes in it come in pairs."""
    cell = rf'(?:"((?:[^"]|"[^"]*")*?)"|([^{delimiter}]*))(?:{delimiter}|$)'
    return [plain or quoted.replace('""', '"') for quoted, plain in re.findall(cell, line)]


def read_excel(path: Path, reading: Reading, sheet: str | None) -> Rows:
    import openpyxl

    @contextmanager
    def workbook(values: bool) -> Iterator[Any]:
        with (
            files.opened(path, ROLE) as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=values)) as book,
        ):
            yield book

    def records() -> Iterator[Record]:
        try:
            with warnings.catch_warnings(action="ignore"), workbook(True) as book, workbook(False) as formulas:
                page = _sheet(book, sheet, path, reading)
                reading.sources.append(f"{path}: the Excel sheet '{page.title}'")
                yield from _checked_cells(page, formulas[page.title], path)
        except UsageError:
            raise
        except Exception as error:  # it has many kinds
            raise UsageError(f"Cannot read '{path}' as an Excel file ({brief(error)}). Save it as .xlsx.") from None

    place = f"{path}, row {{}}"
    return Rows(place, _under_the_header(records(), place, reading))


def _sheet(book: Any, name: str | None, path: Path, reading: Reading) -> Any:
    pages = {page.title: page for page in book.worksheets}
    if name is not None and name not in pages:
        raise UsageError(f"'{path}' has no sheet '{name}'.{suggestion(name, pages)} Choose from {list(pages)}.")
    found = [name] if name else [title for title, page in pages.items() if _has_header(page, reading)]
    if len(found) > 1:
        raise UsageError(f"'{path}' has data in the sheets {found}. Name one, as in '{path}#{found[0]}'.")
    return pages[found[0]] if found else book.worksheets[0]


def _has_header(page: Any, reading: Reading) -> bool:
    rows = (_names([_shown(cell) for cell in row]) for row in islice(_rows(page), HEADER_WITHIN))
    return page.sheet_state == "visible" and any(_is_header(names, reading) for names in rows)


def _rows(page: Any) -> Iterator[Sequence[Any]]:
    page.reset_dimensions()  # some programs write a wrong size, which would cut the sheet short
    yield from page.iter_rows()


def _checked_cells(page: Any, formulas: Any, path: Path) -> Iterator[Record]:
    """It warns of the first formula without a value, which may be in a column that nothing reads."""
    has_warned = False
    for number, (row, sources) in enumerate(zip(_rows(page), _rows(formulas), strict=True), 1):
        for cell, source in zip(row, sources, strict=True):
            if source.data_type == "f" and cell.data_type == "n" and cell.value is None and not has_warned:
                has_warned = True
                log.warning(
                    f"{path}, cell {cell.coordinate}: a formula with no saved value is read as empty. "
                    "Save the file in Excel, or store the cell as text."
                )
        yield number, [_shown(cell) for cell in row]


def _shown(cell: Any) -> str:
    """A number keeps the zeros that its format shows."""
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


def _is_header(names: Sequence[str], reading: Reading) -> bool:
    """It names a prompt's column, or those of a row for each message."""
    return any(map(reading.is_wanted, names)) or layout_of(names) is not None


def _header(first: Sequence[Record], reading: Reading) -> int:
    """Its place. A title may be a wanted word too, but has fewer cells. Without a wanted word, the fullest row."""
    rows = [list(filter(None, _names(cells))) for _, cells in first]
    return max(range(len(rows)), key=lambda place: (_is_header(rows[place], reading), len(rows[place])))


def _without_totals(records: Iterable[Record], reading: Reading) -> Iterator[Record]:
    """A spreadsheet's last row may sum up its columns: it has the word "Total", and otherwise only numbers."""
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
    reading.dropped[TOTALS] += totals is not None


def _under_the_header(records: Iterable[Record], place: str, reading: Reading) -> Iterator[tuple[int, dict[str, str]]]:
    records = iter(records)
    if not (first := list(islice(records, HEADER_WITHIN))):
        return
    at = _header(first, reading)
    names, where = _names(first[at][1]), origin(place, first[at][0])
    if not _is_header(names, reading):
        raise UsageError(
            f"{where}: the header has no column for the prompt, only {list(filter(None, names))!r:.300}. "
            "Name one 'prompt', or set prompt_column. A list of prompts without a header is a .txt file."
        )
    above, fullness = [list(filter(None, _names(cells))) for _, cells in first[:at]], len(list(filter(None, names)))
    if (
        fullness > 1
        and reading.is_wanted("prompt")
        and "prompt" not in map(plain_name, names)
        and above
        and min(map(len, above)) >= fullness
    ):
        raise UsageError(
            f"{where} could be the header, {names!r:.200}, and so could the first row, {above[0]!r:.200}. "
            "Set prompt_column."
        )
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UsageError(f"{where}: two columns are called '{twice}'. Rename one.")
    reading.dropped["above the header"] += sum(any(map(str.strip, cells)) for _, cells in first[:at])
    width = max(index for index, name in enumerate(names, 1) if name)
    for number, cells in _without_totals(chain(first[at + 1 :], records), reading):
        if not any(map(str.strip, cells)):
            reading.dropped["empty"] += 1
        elif any(map(str.strip, cells[width:])):
            raise UsageError(
                f"{origin(place, number)}: the row has more cells than the header, {names[:width]!r:.300}. "
                "Put quotes around a cell that holds the delimiter, or give each column a name."
            )
        elif width > 1 and _names(cells) == names:
            reading.dropped["the header again"] += 1
        else:
            yield number, {name: cell for name, cell in zip(names, chain(cells, [""] * width), strict=False) if name}
