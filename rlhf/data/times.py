"""A cell with a date and perhaps a time, as some locale writes them → something to sort by."""

import re
from datetime import datetime
from functools import partial

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK = re.compile(r"(\d{1,2}):(\d\d)(?::(\d\d))?\s*([ap]m)?")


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
    if clock is None:
        return datetime(year, month, day)
    hour = int(clock[1]) if clock[4] is None else int(clock[1]) % 12 + 12 * (clock[4] == "pm")
    return datetime(year, month, day, hour, int(clock[2]), int(clock[3] or 0))


def _moment(text: str, is_day_first: bool) -> datetime:
    is_iso = re.match(r"\s*\d{4}-\d\d-\d\d($|[T ]\d\d:)", text) and not re.search(r"(?i)[ap]m|utc", text)
    return datetime.fromisoformat(text.strip()) if is_iso else _local(text, is_day_first)


# 01/02/2026 is one day to the first of these, and another to the second.
READERS = (partial(_moment, is_day_first=True), partial(_moment, is_day_first=False))
