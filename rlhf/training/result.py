"""What a finished run returns, and shows."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.metrics import console
from rlhf.metrics.summary import Metrics
from rlhf.report import html
from rlhf.training.journal import Journal
from rlhf.training.settings import FolderSettings


@dataclass(frozen=True)
class Result:
    output: Path  # the run folder
    before: Metrics  # the `eval/` metrics of the untrained model; empty if evaluation is off
    after: Metrics  # and of the trained one
    metrics: list[Metrics] = field(repr=False)  # the lines of metrics.jsonl
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    stopped: str | None = None  # why the run ended before its last iteration
    warnings: list[str] = field(default_factory=list)  # those in warnings.jsonl
    config: Any = field(default=None, repr=False)  # the settings, with every default resolved


def result_of(config: FolderSettings, journal: Journal, model: Any, tokenizer: Any, stopped: str | None) -> Result:
    """Collective."""
    folder, last = journal.folder, journal.last_written
    with journal.runtime.together():
        before, after = journal.evaluation(0), journal.evaluation(last)
        pairs, lines = journal.before_and_after(), journal.read("metrics.jsonl")
        warnings = [record["text"] for record in journal.read("warnings.jsonl")]
    if config.progress and journal.runtime.is_main:
        notes = [f"warning: {text}" for text in warnings]
        notes += [f"Stopped after iteration {last}: {stopped}."] if stopped else []
        places = [f"The report is {report}"] if (report := folder.path / html.NAME).exists() else []
        places += [f"The trained model is in {folder.model}"]
        console.print_result(before, after, pairs, [*notes, *places])
    return Result(folder.path, before, after, lines, model, tokenizer, stopped, warnings, config)
