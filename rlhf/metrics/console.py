"""What the terminal shows: notices and progress on stderr, and the closing table on stdout."""

import io
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import repeat
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from rlhf.metrics.changes import MARK
from rlhf.metrics.regressions import PART, falls, weights_in, without_prefix

Record = Mapping[str, Any]

SHORT = 240  # characters of a text in a table
MOST_OWN_FIGURES = 50  # of a user's, in the closing table
TABLE_ROWS = {
    "kl/mean": ("KL (nats)", ".2f"),
    "length/mean": ("length (tokens)", ".1f"),
    "turns/mean": ("turns", ".1f"),
    "text/truncated": ("cut off", ".0%"),
    "text/distinct_2": ("distinct bigrams", ".0%"),
    "accuracy": ("accuracy", ".1%"),
    "accuracy_longer": ("  if the longer won", ".1%"),
    "accuracy_shorter": ("  if the shorter won", ".1%"),
    "longer_by_label": ("longer, by label", ".0%"),
    "longer_by_model": ("longer, by model", ".0%"),
    "thumbs_up": ("thumbs up", ".0%"),
    "reward/invalid": ("invalid rewards", ".0f"),
}
# The figures that the table leaves to the files. Any other is a user's own.
NOT_IN_TABLE = (
    r"(.*/)?(episodes|rows|tokens|prompts|overlap|(reward|kl|length|turns|tools|text|policy|judge)/.*)|.*_(low|high)"
)


def printable(text: str) -> str:
    """Control characters, written out so that a terminal does not obey them, and halves of surrogate pairs."""
    unprintable = r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unprintable, lambda match: repr(match[0])[1:-1], text)


def escape_unencodable_output() -> None:
    """From now on, stdout writes a character that its encoding lacks as an escape, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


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
        if iteration == done == 0 and bar.tasks[0].completed == 0:
            started = time.monotonic()
        if "time/iteration" in metrics:
            left = timedelta(seconds=round((time.monotonic() - started) / (iteration - done) * (total - iteration)))
            bar.update(task, completed=iteration, description=f"{_status(metrics, '')}  {left} left")
            lines += [] if draws_bar else [f"{_status(metrics, '')}  {left} left"]
        if "time/evaluation" in metrics:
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
    if f"{prefix}loss" in metrics and f"{prefix}episodes" not in metrics:
        return "  ".join(
            f"{key} {_figure(metrics[prefix + key], '.3f')}" for key in ("loss", "accuracy") if prefix + key in metrics
        )
    reward, kl, invalid = (metrics.get(prefix + key) for key in ("reward/mean", "kl/mean", "reward/invalid"))
    status = f"reward {_figure(reward, '.3f')}  KL {_figure(kl, '.2f')}" + (f"  invalid {invalid}" if invalid else "")
    judges = {match[1]: metrics[key] for key in metrics if (match := re.fullmatch(f"{prefix}judge/(.*)/mean", key))}
    return status + "".join(f"  {printable(name)} {_figure(score, '.3f')}" for name, score in judges.items())


def _with_interval(metrics: Record, key: str, form: str) -> str:
    low, high = metrics.get(f"{key}_low"), metrics.get(f"{key}_high")
    return _figure(metrics.get(key), form) + (
        "" if low is None or high is None else f" ({low:{form}} to {high:{form}})"
    )


def _figures(before: Record, after: Record, headings: Sequence[str], fallen: Collection[str]) -> Table:
    """Both have the prefix `eval/`. An interval follows in brackets. The rows of the keys `fallen` are marked."""
    keys, sides = dict.fromkeys([*after, *before]), [before, after][-len(headings) :]
    count = (after or before).get("eval/prompts", (after or before).get("eval/episodes"))
    table = Table(
        f"{count} prompt{'s' * (count != 1)}" if count else "", *headings, box=box.SIMPLE, caption="(95% interval)"
    )
    for column in table.columns:
        column.overflow = "fold"

    def add(label: str, key: str, form: str, gain: bool = False) -> None:
        if key in keys and (not gain or after.get(key) is not None):
            cells = ("" if gain and side is before else _with_interval(side, key, form) for side in sides)
            table.add_row(Text(printable(label) + " (worse)" * (key in fallen)), *cells, style="red" * (key in fallen))

    # A breakdown by a column shows only the reward, and only over all the sets. The files have the rest.
    found = (re.fullmatch(r"eval/(.*?)(reward|judge/.*)/mean", key) for key in keys)
    found = (match for match in found if match and PART not in match[0])  # a reward's name may end like that too
    measures = [m for m in found if m and ("by/" not in m[1] or (m[1].startswith("by/") and m[2] == "reward"))]

    weights = weights_in(without_prefix(after or before))

    def add_measures(whole: bool) -> None:
        for match in (match for match in measures if whole == (not match[1])):
            stem = match[0].removesuffix("mean")
            add(f"{match[1].removeprefix('by/').rstrip('/')} {match[2].replace('/', ' ', 1)}".strip(), match[0], ".3f")
            add("  gain", f"{stem}gain", "+.3f", gain=True)
            add("  win rate", f"{stem}win_rate" if whole else "", ".0%", gain=True)
            for name, weight in weights.items() if match[2] == "reward" and "by/" not in match[1] else ():
                key = f"eval/{match[1]}{PART}{name}"
                add(f"  {name}" + f" (weight {weight:g})" * (weight != 1), key, ".3f")
                add("    gain", f"{key}/gain", "+.3f", gain=True)

    add_measures(whole=True)
    for key, (label, form) in TABLE_ROWS.items():
        add(label, f"eval/{key}", form)
    add_measures(whole=False)
    names = (key.removeprefix("eval/") for key in keys if not key.endswith(MARK))
    own = [name for name in names if name not in TABLE_ROWS and not re.fullmatch(NOT_IN_TABLE, name, re.DOTALL)]
    for name in own[:MOST_OWN_FIGURES]:
        add(name, f"eval/{name}", ".3g")
    if len(own) > MOST_OWN_FIGURES:
        table.add_row(f"and {len(own) - MOST_OWN_FIGURES:,} more in the files")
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
        fallen = falls(without_prefix(before), without_prefix(after))
        for fall in fallen:
            console.print(Text(f"warning: {printable(fall.text)}", "bold red"), soft_wrap=True)
        console.print(_figures(before, after, headings, {f"eval/{key}" for fall in fallen for key in fall.keys}))
    if pairs:
        samples = Table("prompt", *headings, box=box.HORIZONTALS, show_lines=True)
        for column in samples.columns:
            column.overflow = "fold"
        for pair in pairs:
            texts = (cell(transcript(s), None if whole_texts else SHORT) for s in pair)
            scores = map(_scores, pair)
            samples.add_row(prompt_cell(pair[0]["prompt"]), *map(Text.append, texts, scores, repeat("bold")))
        console.print(samples)
    for line in closing_lines:
        console.print(Text(printable(line)), soft_wrap=True)


def _scores(sample: Record) -> str:
    if "reward" not in sample:
        return ""
    parts = [f"{name} {_figure(score, '.2f')}" for name, score in sample.get("parts", {}).items() if "/" not in name]
    each = f": {printable(', '.join(parts))}" if parts[1:] else ""
    return f" ({_figure(sample['reward'], '.2f')}{each})"


def transcript(sample: Record) -> str:
    """A sample's completion or, if it has several turns, all that follows its prompt."""
    if len(messages := sample.get("messages", ())) < 2:
        return sample["completion"]
    lines = []
    for message in messages:
        calls = (call["function"] for call in message.get("tool_calls", ()))
        said = [
            message["content"],
            *(f"{call['name']}({json.dumps(call['arguments'], default=str)})" for call in calls),
        ]
        lines.append(f"[{message['role']}] {' '.join(filter(None, said))}")
    return "\n".join(lines)


def prompt_cell(prompt: str | Sequence[Record]) -> Text:
    """Of a conversation, its last message."""
    return cell(prompt if isinstance(prompt, str) else prompt[-1]["content"])


def cell(text: str, limit: int | None = SHORT) -> Text:
    """Without a limit, its lines stay lines."""
    text = text.strip()
    if limit is None:
        return Text("\n".join(map(printable, text.split("\n"))))
    return Text(printable(text[:limit] + "…" * (len(text) > limit)))
