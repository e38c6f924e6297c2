"""What the terminal shows: notices and progress on stderr, and the closing table on stdout."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

Record = Mapping[str, Any]

TABLE_ROWS = {
    "eval/reward/mean": ("reward", ".3f"),
    "eval/kl/mean": ("KL (nats per sequence)", ".2f"),
    "eval/length/mean": ("length (tokens)", ".1f"),
    "eval/text/truncated": ("cut off at the length limit", ".0%"),
    "eval/text/distinct_2": ("distinct bigrams", ".0%"),
    "eval/reward/invalid": ("invalid rewards", "d"),
}


def printable(text: str) -> str:
    """Control characters, written out so that a terminal does not obey them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: repr(match[0])[1:-1], text)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:  # otherwise the application shows its logs itself
            label = "warning: " if record.levelno >= logging.WARNING else ""
            print(label + printable(record.getMessage()), file=sys.stderr)


_NOTICES = _Notices()


def show_notices(is_main: bool, progress: bool) -> None:
    log = logging.getLogger("rlhf")
    log.addHandler(_NOTICES)
    log.setLevel((logging.INFO if progress else logging.WARNING) if is_main else logging.ERROR)


def _figure(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)


@contextmanager
def progress(done: int, total: int, visible: bool) -> Iterator[Callable[[Record], None]]:
    """Yields a function to call with each iteration's metrics. It draws a bar, or without a terminal prints lines."""
    console = Console(stderr=True)
    draws_bar = visible and (console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal))
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty())
    task = bar.add_task("starting", total=total, completed=done)
    started = time.monotonic()

    def show(metrics: Record) -> None:
        nonlocal started
        iteration, lines = metrics["iteration"], []
        if iteration == 0:
            started = time.monotonic()
        else:
            left = timedelta(seconds=round((time.monotonic() - started) / (iteration - done) * (total - iteration)))
            bar.update(task, completed=iteration, description=f"{_status(metrics, '')}  {left} left")
            lines += [] if draws_bar else [f"{_status(metrics, '')}  {left} left"]
        if "eval/episodes" in metrics:
            lines.append(f"held-out {_status(metrics, 'eval/')}")
        for line in lines if visible else ():
            print(f"iteration {iteration}/{total}  {line}", file=sys.stderr, flush=True)

    if draws_bar:
        bar.start()
    try:
        yield show
    finally:
        if draws_bar:
            bar.stop()


def _status(metrics: Record, prefix: str) -> str:
    reward, kl, invalid = (metrics[prefix + key] for key in ("reward/mean", "kl/mean", "reward/invalid"))
    return f"reward {_figure(reward, '.3f')}  KL {_figure(kl, '.2f')}" + (f"  invalid {invalid}" if invalid else "")


def print_result(before: Record, after: Record, pairs: Sequence[tuple[Record, Record]], closing_line: str) -> None:
    """`pairs` are held-out samples of the same prompt, before and after."""
    console = Console()
    if before or after:
        figures = Table(f"{(after or before)['eval/episodes']} held-out prompts", "before", "after", box=box.SIMPLE)
        for key, (label, form) in TABLE_ROWS.items():
            figures.add_row(label, _figure(before.get(key), form), _figure(after.get(key), form))
        console.print(figures)
    if pairs:
        samples = Table("prompt", "before", "after", box=box.HORIZONTALS, show_lines=True)
        for column in samples.columns:
            column.overflow = "fold"
        for old, new in pairs:
            scored = (cell(s["completion"]).append(f" ({_figure(s['reward'], '.2f')})", "bold") for s in (old, new))
            samples.add_row(prompt_cell(old["prompt"]), *scored)
        console.print(samples)
    console.print(Text(printable(closing_line)), soft_wrap=True)


def prompt_cell(prompt: str | Sequence[Record]) -> Text:
    """Of a conversation, its last message."""
    return cell(prompt if isinstance(prompt, str) else prompt[-1]["content"])


def cell(text: str) -> Text:
    text = text.strip()
    return Text(printable(text[:240] + "…" * (len(text) > 240)))
