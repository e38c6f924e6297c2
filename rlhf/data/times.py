"""Cells with numbers, dates or times, as some locale writes them → something to sort by."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK = re.compile(r"(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?", re.IGNORECASE)
DAY = timedelta(days=1)


def readings(cells: list[str]) -> list[list[Any]]:
    """Each way in which all of them can be read: 01/02/2026 is one day in Europe, and another in America."""
    found: list[list[Any]] = []
    with suppress(ValueError):
        found.append([float(cell) for cell in cells])
    for is_day_first in (True, False):
        with suppress(ValueError):
            moments = [_moment(cell, is_day_first) for cell in cells]
            if len({moment.tzinfo is None for moment in moments}) == 1:  # or they cannot be compared
                found.append(moments)
    clocks = [_since_midnight(clock) for cell in cells if (clock := CLOCK.fullmatch(cell.strip()))]
    if len(clocks) == len(cells):  # without dates, each is the nearest such time to the first, even across midnight
        found.append([(clock - clocks[0] + DAY / 2) % DAY for clock in clocks])
    return found


def with_date(time: str, date: str) -> str:
    """A spreadsheet may give a date the time 00:00."""
    return f"{CLOCK.split(date)[0].rstrip('T ')} {time.strip()}".strip() if CLOCK.match(time.strip()) else time


def _since_midnight(clock: re.Match[str]) -> timedelta:
    hours = int(clock[1]) if clock[4] is None else int(clock[1]) % 12 + 12 * (clock[4].lower() == "pm")
    return timedelta(hours=hours, minutes=int(clock[2]), seconds=float((clock[3] or "0").replace(",", ".")))


def _local(text: str, is_day_first: bool) -> datetime:
    """Raises ValueError if the text is no such date."""
    text = text.lower()
    clock = CLOCK.search(text)
    date = text[: clock.start()] if clock else text
    numbers = [int(number) for number in re.findall(r"\d{1,4}", date)]
    if named := [number for number, name in enumerate(MONTHS, 1) if name in date]:
        day, year = numbers
        month = named[0]
    elif numbers and numbers[0] > 31:
        year, month, day = numbers
    elif is_day_first:
        day, month, year = numbers
    else:
        month, day, year = numbers
    return datetime(year, month, day) + (_since_midnight(clock) if clock else timedelta())


def _moment(text: str, is_day_first: bool) -> datetime:
    is_iso = re.match(r"\s*\d{4}-\d\d-\d\d($|[T ]\d\d:)", text) and not re.search(r"(?i)[ap]m|utc", text)
    return datetime.fromisoformat(text.strip()) if is_iso else _local(text, is_day_first)
