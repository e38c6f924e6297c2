"""This writes to the terminal: notices and progress on stderr, and the closing table on stdout."""

import io
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from rlhf.errors import counted
from rlhf.metrics.changes import MARK
from rlhf.metrics.length_doubt import length_doubt
from rlhf.metrics.regressions import PART, regressions, weighted_name, weights_in, without_prefix

Record = Mapping[str, Any]

MAX_CELL_LENGTH = 240  # characters of a text in a table
MAX_USER_METRICS = 50  # in the closing table
TABLE_ROWS = {
    "kl/mean": ("KL (nats)", ".2f"),
    "length/mean": ("length (tokens)", ".1f"),
    "turns/mean": ("turns", ".1f"),
    "text/truncated": ("cut off", ".0%"),
    "text/distinct_2": ("distinct bigrams", ".0%"),
    "accuracy": ("accuracy", ".1%"),
    "balanced_accuracy": ("balanced accuracy", ".1%"),
    "accuracy_longer": ("  if the longer won", ".1%"),
    "accuracy_shorter": ("  if the shorter won", ".1%"),
    "longer_by_label": ("longer, by label", ".0%"),
    "longer_by_model": ("longer, by model", ".0%"),
    "thumbs_up": ("thumbs up", ".0%"),
    "reward/invalid": ("invalid rewards", ".0f"),
}
# The built-in metrics that the table leaves to the log files. Any other metric is a user's.
NOT_IN_TABLE = (
    r"(.*/)?(episodes|rows|tokens|prompts|overlap|(reward|kl|length|turns|tools|text|policy|judge)/.*)|.*_(low|high)"
)


def printable(text: str) -> str:
    """Escapes control characters, so that a terminal does not obey them, and halves of surrogate pairs."""
    unprintable = r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unprintable, lambda match: repr(match[0])[1:-1], text)


def escape_unencodable_output() -> None:
    """From now on, stdout writes a character that its encoding lacks as an escape, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:  # otherwise the application shows its logs itself
            label = "warning: " if record.levelno >= logging.WARNING else ""
            print(label + printable(record.getMessage()), file=sys.stderr)


_NOTICES = _NoticeHandler()


def show_notices(is_main: bool, progress: bool) -> None:
    log = logging.getLogger("rlhf")
    log.addHandler(_NOTICES)
    if is_main:
        log.setLevel(logging.INFO if progress else logging.WARNING)
    else:
        log.setLevel(logging.ERROR)


def _format(value: float | None, form: str) -> str:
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
        iteration = metrics["iteration"]
        if iteration == done == bar.tasks[0].completed:  # leaves the first evaluation out of the ETA
            started = time.monotonic()
        lines = []
        if "time/iteration" in metrics:
            left = timedelta(seconds=round((time.monotonic() - started) / (iteration - done) * (total - iteration)))
            status = f"{_status(metrics, '')}  {left} left"
            bar.update(task, completed=iteration, description=status)
            if not draws_bar:
                lines.append(status)
        if "time/evaluation" in metrics:
            lines.append(f"held-out {_status(metrics, 'eval/')}")
        if visible:
            for line in lines:
                print(f"iteration {iteration}/{total}  {line}", file=sys.stderr, flush=True)

    with bar if draws_bar else nullcontext():
        yield show


def _status(metrics: Record, prefix: str) -> str:
    if f"{prefix}loss" in metrics and f"{prefix}episodes" not in metrics:
        return "  ".join(
            f"{key} {_format(metrics[prefix + key], '.3f')}" for key in ("loss", "accuracy") if prefix + key in metrics
        )
    reward, kl, invalid = (metrics.get(prefix + key) for key in ("reward/mean", "kl/mean", "reward/invalid"))
    status = f"reward {_format(reward, '.3f')}  KL {_format(kl, '.2f')}"
    if invalid:
        status += f"  invalid {invalid}"
    for key, score in metrics.items():
        if judge := re.fullmatch(f"{prefix}judge/(.*)/mean", key):
            status += f"  {printable(judge[1])} {_format(score, '.3f')}"
    return status


def _with_interval(metrics: Record, key: str, form: str) -> str:
    low = metrics.get(f"{key}_low")
    high = metrics.get(f"{key}_high")
    text = _format(metrics.get(key), form)
    return text if low is None or high is None else f"{text} ({low:{form}} to {high:{form}})"


def metrics_table(before: Record, after: Record, headings: Sequence[str]) -> Table:
    """The keys of `before` and `after` have the prefix `eval/`. The rows of what has fallen are marked."""
    falls = regressions(without_prefix(before), without_prefix(after))
    fallen = {f"eval/{key}" for fall in falls for key in fall.keys}
    keys = dict.fromkeys([*after, *before])
    sides = [before, after][-len(headings) :]
    latest = after or before
    count = latest.get("eval/prompts", latest.get("eval/episodes"))
    columns = _folding_columns(counted(count, "prompt") if count else "", *headings)
    table = Table(*columns, box=box.SIMPLE, caption="(95% interval)")

    def add(label: str, key: str, form: str, is_gain: bool = False) -> None:
        if key not in keys or (is_gain and after.get(key) is None):
            return
        cells = ("" if is_gain and side is before else _with_interval(side, key, form) for side in sides)
        if key in fallen:
            table.add_row(Text(f"{printable(label)} (worse)"), *cells, style="red")
        else:
            table.add_row(Text(printable(label)), *cells)

    def add_score(subset: str, scorer: str) -> None:
        stem = f"eval/{subset}{scorer}"
        label = f"{subset.removeprefix('by/').rstrip('/')} {scorer.replace('/', ' ', 1)}"
        add(label.strip(), f"{stem}/mean", ".3f")
        add("  gain", f"{stem}/gain", "+.3f", is_gain=True)
        add("    at equal length", f"{stem}/gain_at_equal_length", "+.3f", is_gain=True)
        if not subset:
            add("  win rate", f"{stem}/win_rate", ".0%", is_gain=True)
            add("    at equal length", f"{stem}/win_rate_at_equal_length", ".0%", is_gain=True)
        if scorer == "reward" and "by/" not in subset:
            for name, weight in weights_in(without_prefix(latest)).items():
                key = f"eval/{subset}{PART}{name}"
                add(f"  {weighted_name(name, weight)}", key, ".3f")
                add("    gain", f"{key}/gain", "+.3f", is_gain=True)
                add("      at equal length", f"{key}/gain_at_equal_length", "+.3f", is_gain=True)

    # A reward's name may also end in `reward/mean`, so the keys of single rewards are left out.
    matches = (re.fullmatch(r"eval/(.*?)(reward|judge/.*)/mean", key) for key in keys if PART not in key)
    scores = [match.groups() for match in matches if match]
    for subset, scorer in scores:
        if not subset:
            add_score(subset, scorer)
    for key, (label, form) in TABLE_ROWS.items():
        add(label, f"eval/{key}", form)
    for subset, scorer in scores:
        # A breakdown by a column shows only the reward, and only over all the sets. The files have the rest.
        if subset and ("by/" not in subset or (subset.startswith("by/") and scorer == "reward")):
            add_score(subset, scorer)
    names = (key.removeprefix("eval/") for key in keys if not key.endswith(MARK))
    user_metrics = [
        name for name in names if name not in TABLE_ROWS and not re.fullmatch(NOT_IN_TABLE, name, re.DOTALL)
    ]
    for name in user_metrics[:MAX_USER_METRICS]:
        add(name, f"eval/{name}", ".3g")
    if len(user_metrics) > MAX_USER_METRICS:
        table.add_row(f"and {len(user_metrics) - MAX_USER_METRICS:,} more in the files")
    return table


def print_result(
    before: Record,
    after: Record,
    pairs: Sequence[Sequence[Record]],
    closing_lines: Sequence[str],
    headings: Sequence[str] = ("before", "after"),
    whole_texts: bool = False,
) -> None:
    """`pairs` are samples of the same prompt, one for each heading. With one heading, `before` is not shown."""
    escape_unencodable_output()
    console = Console()
    if before or after:
        for fall in regressions(without_prefix(before), without_prefix(after)):
            console.print(Text(f"warning: {printable(fall.text)}", "bold red"), soft_wrap=True)
        console.print(metrics_table(before, after, headings))
    if pairs:
        samples = text_table("prompt", *headings)
        limit = None if whole_texts else MAX_CELL_LENGTH
        for pair in pairs:
            cells = (cell(transcript(sample), limit).append(_scores(sample), "bold") for sample in pair)
            samples.add_row(prompt_cell(pair[0]["prompt"]), *cells)
        console.print(samples)
    if doubt := length_doubt(without_prefix(before), without_prefix(after)):
        console.print(Text(f"warning: {doubt}", "yellow"), soft_wrap=True)
    for line in closing_lines:
        console.print(Text(printable(line)), soft_wrap=True)


def text_table(*headings: str) -> Table:
    return Table(*_folding_columns(*headings), box=box.HORIZONTALS, show_lines=True)


def _folding_columns(*headings: str) -> list[Column]:
    return [Column(heading, overflow="fold") for heading in headings]


def _scores(sample: Record) -> str:
    if "reward" not in sample:
        return ""
    parts = [f"{name} {_format(score, '.2f')}" for name, score in sample.get("parts", {}).items() if "/" not in name]
    breakdown = f": {printable(', '.join(parts))}" if len(parts) > 1 else ""
    return f" ({_format(sample['reward'], '.2f')}{breakdown})"


def transcript(sample: Record) -> str:
    """A sample's completion or, if it has several turns, all that follows its prompt."""
    messages = sample.get("messages", ())
    if len(messages) < 2:
        return sample["completion"]
    lines = []
    for message in messages:
        parts = [message["content"]]
        for call in message.get("tool_calls", ()):
            function = call["function"]
            parts.append(f"{function['name']}({json.dumps(function['arguments'], default=str)})")
        lines.append(f"[{message['role']}] {' '.join(filter(None, parts))}")
    return "\n".join(lines)


def prompt_cell(prompt: str | Sequence[Record]) -> Text:
    """A conversation is shown by its last message."""
    return cell(prompt if isinstance(prompt, str) else prompt[-1]["content"])


def cell(text: str, limit: int | None = MAX_CELL_LENGTH) -> Text:
    """A text for a table. With a limit it is shortened to one line, and without one it keeps its line breaks."""
    text = text.strip()
    if limit is None:
        return Text("\n".join(map(printable, text.split("\n"))))
    return Text(printable(f"{text[:limit]}…" if len(text) > limit else text))
