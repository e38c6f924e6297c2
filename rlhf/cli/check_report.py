"""`rlhf check`'s report, for a terminal."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.errors import counted
from rlhf.metrics.console import cell, printable, prompt_cell, transcript

MOST_SOURCES = 10


def print_check(report: Mapping[str, Any]) -> None:
    console = Console(highlight=False)

    def say(line: str) -> None:
        console.print(Text(printable(line)), soft_wrap=True)

    for source in report["sources"][:MOST_SOURCES]:
        say(source)
    if (more := len(report["sources"]) - MOST_SOURCES) > 0:
        say(f"and {counted(more, 'more file')}")
    say(f"{counted(report['rows'], 'row')}, with {counted(report['conversations'], 'conversation')}.")
    say(f"The prompt is {report['prompt_from']}.")
    for what, count in report["dropped"].items():
        say(f"Dropped {counted(count, 'more row')} ({what}).")
    for what, count in report["changed"].items():
        say(f"{counted(count, 'row')} {what}.")
    if report["columns"]:
        say(f"Other columns, for the reward: {', '.join(map(str, report['columns']))}")
    if "memory" not in report:
        console.print(_rows(report["first_rows"]))
        return
    tokens = report["prompt_tokens"]
    say(f"{report['training_prompts']} to train on, and {report['held_out_prompts']} held out.")
    say(f"Prompts have {tokens['median']} tokens in the median, and {tokens['longest']} at most.")
    say(f"Stop tokens: {' '.join(report['stop_tokens']) or 'none'}")
    say("The first prompt, as the model reads it:")
    for line in report["rendered_prompt"].split("\n"):
        say(f"  | {line}")
    if "samples" in report:
        console.print(_samples(report["samples"]))
    console.print(_memory(report["memory"]))

    layout, memory = report["layout"], report["memory"]
    kind = "sharded" if layout["sharded"] else "replicated"
    who = "One process" if layout["processes"] == 1 else f"Each of {layout['processes']} {kind} processes"
    verdict = "It fits" if memory["fits"] else "It does NOT fit"
    say(
        f"{who} on {layout['device']}, in {layout['dtype']}, needs about {_gb(memory['peak'])} GB. "
        f"{verdict} in {_gb(layout['device_bytes'])} GB. A checkpoint takes {_gb(memory['checkpoint'])} GB of disk."
    )
    for device, size in memory["workers_elsewhere"].items():
        say(f"The evaluation workers on {device} need about {_gb(size)} GB there.")
    if seconds := report.get("seconds"):
        whole = timedelta(seconds=round(seconds["run"]))
        say(f"On this machine an iteration takes about {seconds['iteration']:.1f} s, and the run about {whole}.")
    if report.get("resumes_from"):
        say(f"The run would resume from {report['resumes_from']}")


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f}"


def _rows(rows: list[Mapping[str, Any]]) -> Table:
    table = Table("prompt", "other columns", box=box.HORIZONTALS, show_lines=True)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        turns = (
            [row["prompt"]]
            if isinstance(row["prompt"], str)
            else (f"{m['role']}: {m['content']}" for m in row["prompt"])
        )
        others = (f"{name}: {value}" for name, value in row["columns"].items())
        table.add_row(*(Text("\n").join(map(cell, texts)) for texts in (turns, others)))
    return table


def _samples(samples: list[Mapping[str, Any]]) -> Table:
    table = Table("prompt", "completion", "ending", "reward", box=box.HORIZONTALS, show_lines=True)
    for column in table.columns:
        column.overflow = "fold"
    for sample in samples:
        reward = f"invalid: {sample['failure']}" if sample["failure"] else f"{sample['reward']:.3f}"
        table.add_row(prompt_cell(sample["prompt"]), cell(transcript(sample)), sample["ending"], cell(reward))
    return table


def _memory(memory: Mapping[str, Any]) -> Table:
    table = Table("memory", "GB", box=box.SIMPLE)
    table.columns[1].justify = "right"
    for name, size in memory["held"].items():
        table.add_row(name, _gb(size))
    table.add_section()
    for name, size in memory["stages"].items():
        table.add_row(f"and in the {name} stage", f"+ {_gb(size)}")
    return table
