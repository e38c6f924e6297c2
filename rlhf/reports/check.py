"""This prints the report of `rlhf check` in a terminal."""

from collections.abc import Iterator
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.errors import counted
from rlhf.metrics.console import Record, cell, printable, prompt_cell, text_table, transcript

MOST_SOURCES = 10


def print_check(report: Record) -> None:
    console = Console(highlight=False)

    def print_line(line: str) -> None:
        console.print(Text(printable(line)), soft_wrap=True)

    for source in report["sources"][:MOST_SOURCES]:
        print_line(source)
    unlisted = len(report["sources"]) - MOST_SOURCES
    if unlisted > 0:
        print_line(f"and {counted(unlisted, 'more file')}")
    print_line(f"{counted(report['rows'], 'row')}, with {counted(report['conversations'], 'conversation')}.")
    for name, share in report["sets"].items():
        print_line(
            f"The set '{name}' has {counted(share['rows'], 'row')}, and is {share['share']:.0%} of the training."
        )
    print_line(f"The prompt is {report['prompt_from']}.")
    for reason, count in report["dropped"].items():
        print_line(f"Dropped {counted(count, 'more row')} ({reason}).")
    for reason, count in report["changed"].items():
        print_line(f"{counted(count, 'row')} {reason}.")
    if report["columns"]:
        purpose = ", for the reward" if report.get("setting", "prompts") == "prompts" else ""
        print_line(f"Other columns{purpose}: {', '.join(map(str, report['columns']))}")
    if "memory" not in report:  # only the prompts were checked
        console.print(_rows_table(report["first_rows"]))
        return
    for line in _on_examples(report) if "first_example" in report else _on_prompts(report):
        print_line(line)
    if "samples" in report:
        console.print(_samples_table(report["samples"]))
    console.print(_memory_table(report["memory"]))

    layout = report["layout"]
    memory = report["memory"]
    kind = "sharded" if layout["sharded"] else "replicated"
    subject = "One process" if layout["processes"] == 1 else f"Each of {layout['processes']} {kind} processes"
    fit = "It fits" if memory["fits"] else "It does NOT fit"
    print_line(
        f"{subject} on {layout['device']}, in {layout['dtype']}, needs about {_gb(memory['peak'])} GB. "
        f"{fit} in {_gb(layout['device_bytes'])} GB. A checkpoint takes {_gb(memory['checkpoint'])} GB of disk."
    )
    for device, size in memory["workers_elsewhere"].items():
        print_line(f"The evaluation workers on {device} need about {_gb(size)} GB there.")
    if seconds := report.get("seconds"):
        run_time = timedelta(seconds=round(seconds["run"]))
        print_line(
            f"On this machine an iteration takes about {seconds['iteration']:.1f} s, and the run about {run_time}."
        )
    if vllm := report.get("vllm"):
        print_line("To start a vLLM server for this run by hand:")
        print_line(f"  {vllm['command']}")
        if "servers" in vllm:
            servers = ", ".join(vllm["servers"])
            print_line(f"The log-probs of {servers} are within {vllm['log_prob_error']:.1g} nats of the learner's.")
    if report.get("resumes_from"):
        print_line(f"The run would resume from {report['resumes_from']}")


def _on_prompts(report: Record) -> Iterator[str]:
    tokens = report["prompt_tokens"]
    yield f"{report['training_prompts']} to train on, and {report['held_out_prompts']} held out."
    yield f"Prompts have {tokens['median']} tokens in the median, and {tokens['longest']} at most."
    yield f"Stop tokens: {' '.join(report['stop_tokens']) or 'none'}"
    yield "The first prompt, as the model reads it:"
    yield from _quoted(report["rendered_prompt"])


def _on_examples(report: Record) -> Iterator[str]:
    tokens = report["example_tokens"]
    steps = counted(report["iterations"], "iteration")
    yield f"{report['training_examples']} to train on in {steps}, and {report['held_out_examples']} held out."
    yield f"Examples have {tokens['median']} tokens in the median, and {tokens['longest']} at most."
    for pieces in report["first_example"]:
        marks = ", with the tokens in the loss between [[ and ]]" if any(is_trained for _, is_trained in pieces) else ""
        yield f"A text of the first example, as the model reads it{marks}:"
        yield from _quoted("".join(f"[[{text}]]" if is_trained else text for text, is_trained in pieces))


def _quoted(text: str) -> Iterator[str]:
    return (f"  | {line}" for line in text.split("\n"))


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f}"


def _rows_table(rows: list[Record]) -> Table:
    table = text_table("prompt", "other columns")
    for row in rows:
        prompt = row["prompt"]
        turns = [prompt] if isinstance(prompt, str) else [f"{turn['role']}: {turn['content']}" for turn in prompt]
        columns = [f"{name}: {value}" for name, value in row["columns"].items()]
        table.add_row(*(Text("\n").join(map(cell, texts)) for texts in (turns, columns)))
    return table


def _samples_table(samples: list[Record]) -> Table:
    table = text_table("prompt", "completion", "ending", "reward")
    for sample in samples:
        reward = f"invalid: {sample['failure']}" if sample["failure"] else f"{sample['reward']:.3f}"
        table.add_row(prompt_cell(sample["prompt"]), cell(transcript(sample)), sample["ending"], cell(reward))
    return table


def _memory_table(memory: Record) -> Table:
    table = Table("memory", "GB", box=box.SIMPLE)
    table.columns[1].justify = "right"
    for name, size in memory["held"].items():
        table.add_row(name, _gb(size))
    table.add_section()
    for name, size in memory["stages"].items():
        table.add_row(f"and in the {name} stage", f"+ {_gb(size)}")
    return table
