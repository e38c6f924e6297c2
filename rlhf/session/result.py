"""Builds the `Result` that a finished run returns, and prints its summary."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.config.training import FolderSettings
from rlhf.metrics import console
from rlhf.metrics.changes import changed_after, changes_in
from rlhf.metrics.findings import findings
from rlhf.metrics.summary import Metrics
from rlhf.reports import html, notebook
from rlhf.session.run_logger import SHOWN, RunLogger
from rlhf.session.samples import Sample
from rlhf.storage.positions import first_iteration

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    output: Path  # the run folder
    before: Metrics  # the untrained model's `eval/` metrics; None where a resume has changed how one is measured
    after: Metrics  # the trained model's. Both are empty if evaluation is off
    metrics: list[Metrics] = field(repr=False)  # the lines of metrics.jsonl
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    stopped: str | None = None  # why the run ended before its last iteration
    warnings: list[str] = field(default_factory=list)  # each reward that fell, and then those in warnings.jsonl
    config: Any = field(default=None, repr=False)  # the settings, with every default resolved

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        stop = [f"Stopped early: {self.stopped}."] if self.stopped else []
        notes = [*self.warnings, *stop, f"The run is in {self.output}"]
        return notebook.result_html(notes, {"": (self.before, self.after)}, ("before", "after"))


def build_result(config: FolderSettings, logger: RunLogger, model: Any, tokenizer: Any, stopped: str | None) -> Result:
    """Collective: reads the result back from the run's logs, and prints it on rank 0."""
    folder = logger.folder
    with logger.runtime.failing_together():
        lines = logger.read("metrics.jsonl")
        samples = logger.read("samples.jsonl")
        warnings = [record["text"] for record in logger.read("warnings.jsonl")]
    warnings += logger.health.unwritten  # a finished run that is resumed writes no more lines
    first = first_iteration(config.branch_from)
    after = _evaluation(lines, logger.last_written)
    changes = changes_in(after, "eval/")
    before = {
        key: None if changed_after(key.removeprefix("eval/"), changes) >= 0 else value
        for key, value in _evaluation(lines, first).items()
    }
    pairs = _before_and_after(samples, first, logger.last_written)
    if changed_after("reward/mean", changes) >= 0:
        pairs = [({key: value for key, value in old.items() if key != "reward"}, new) for old, new in pairs]
    found = findings(before, after)
    if not config.progress:
        for text in found:
            log.warning(text)
    elif logger.runtime.is_main:
        notes = [f"warning: {text}" for text in warnings]
        if stopped:
            notes.append(f"Stopped after iteration {logger.last_written}: {stopped}.")
        if (folder.path / html.NAME).exists():
            notes.append(f"The report is {folder.path / html.NAME}")
        console.print_result(before, after, pairs, [*notes, f"The trained model is in {folder.model}"])
    return Result(folder.path, before, after, lines, model, tokenizer, stopped, found + warnings, config)


def _evaluation(lines: list[Metrics], iteration: int) -> Metrics:
    """Returns an iteration's `eval/` metrics, which are empty if it was not evaluated."""
    lines = [line for line in lines if line["iteration"] == iteration]
    return {key: value for line in lines for key, value in line.items() if key.startswith("eval/")}


def _before_and_after(samples: list[Sample], first: int, last: int) -> list[tuple[Sample, Sample]]:
    """Pairs the first and last completion of a few held-out prompts: the first prompts, not the best."""
    samples = samples[::-1]  # so that the dicts keep each prompt's first sample
    before, after = (
        {repr(s["prompt"]): s for s in samples if s["split"] == "eval" and s["iteration"] == iteration}
        for iteration in (first, last)
    )
    return [(before[prompt], after[prompt]) for prompt in reversed(before) if prompt in after][:SHOWN]
