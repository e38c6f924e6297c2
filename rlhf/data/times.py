"""Parses cells with numbers, dates or times, in several locales' formats, into keys to sort by."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK = re.compile(r"(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?", re.IGNORECASE)
DAY = timedelta(days=1)


def sort_keys(cells: list[str]) -> list[list[Any]]:
    """One list of keys for each way to read all the cells: 01/02/2026 is one day in Europe, and another in America."""
    candidates: list[list[Any]] = []
    with suppress(ValueError):
        candidates.append([float(cell) for cell in cells])
    for is_day_first in (True, False):
        with suppress(ValueError):
            moments = [_parse_datetime(cell, is_day_first) for cell in cells]
            if len({moment.tzinfo is None for moment in moments}) == 1:  # naive and aware ones cannot be compared
                candidates.append(moments)
    clocks = [_since_midnight(clock) for cell in cells if (clock := CLOCK.fullmatch(cell.strip()))]
    if len(clocks) == len(cells):
        # Without dates, each time is taken to be within 12 hours of the first, even across midnight.
        candidates.append([(clock - clocks[0] + DAY / 2) % DAY for clock in clocks])
    return candidates


def with_date(time: str, date: str) -> str:
    """Joins a time of day to its date, without the 00:00 that a spreadsheet may add to a date. Other texts stay."""
    return f"{CLOCK.split(date)[0].rstrip('T ')} {time.strip()}".strip() if CLOCK.match(time.strip()) else time


def _since_midnight(clock: re.Match[str]) -> timedelta:
    hours = int(clock[1])
    if clock[4]:
        hours %= 12
        if clock[4].lower() == "pm":
            hours += 12
    return timedelta(hours=hours, minutes=int(clock[2]), seconds=float((clock[3] or "0").replace(",", ".")))


def _parse_local(text: str, is_day_first: bool) -> datetime:
    """Parses a date that is not in ISO format. Raises ValueError if the text is no date."""
    text = text.lower()
    clock = CLOCK.search(text)
    date = text[: clock.start()] if clock else text
    numbers = [int(number) for number in re.findall(r"\d{1,4}", date)]
    if named_months := [number for number, name in enumerate(MONTHS, 1) if name in date]:
        day, year = numbers
        month = named_months[0]
    elif numbers and numbers[0] > 31:
        year, month, day = numbers
    elif is_day_first:
        day, month, year = numbers
    else:
        month, day, year = numbers
    return datetime(year, month, day) + (_since_midnight(clock) if clock else timedelta())


def _parse_datetime(text: str, is_day_first: bool) -> datetime:
    is_iso = re.match(r"\s*\d{4}-\d\d-\d\d($|[T ]\d\d:)", text) and not re.search(r"(?i)[ap]m|utc", text)
    return datetime.fromisoformat(text.strip()) if is_iso else _parse_local(text, is_day_first)
