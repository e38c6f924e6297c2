"""What a finished run returns, and shows."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.config.training import FolderSettings
from rlhf.metrics import console
from rlhf.metrics.changes import changed_after, changes_in
from rlhf.metrics.regressions import regressions, without_prefix
from rlhf.metrics.summary import Metrics
from rlhf.report import html
from rlhf.session.run_logger import RunLogger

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


def result_of(config: FolderSettings, journal: RunLogger, model: Any, tokenizer: Any, stopped: str | None) -> Result:
    """Collective."""
    folder, last = journal.folder, journal.last_written
    with journal.runtime.failing_together():
        before, after = journal.evaluation(0), journal.evaluation(last)
        pairs, lines = journal.before_and_after(), journal.read("metrics.jsonl")
        warnings = [record["text"] for record in journal.read("warnings.jsonl")]
    warnings += journal.health.unwritten  # of a finished run that is only reported again
    changes = changes_in(after, "eval/")
    before = {
        key: None if changed_after(key.removeprefix("eval/"), changes) >= 0 else value for key, value in before.items()
    }
    if changed_after("reward/mean", changes) >= 0:
        pairs = [({key: value for key, value in old.items() if key != "reward"}, new) for old, new in pairs]
    fallen = [fall.text for fall in regressions(without_prefix(before), without_prefix(after))]
    if not config.progress:
        for text in fallen:
            log.warning(text)
    elif journal.runtime.is_main:
        notes = [f"warning: {text}" for text in warnings]
        notes += [f"Stopped after iteration {last}: {stopped}."] if stopped else []
        places = [f"The report is {report}"] if (report := folder.path / html.NAME).exists() else []
        places += [f"The trained model is in {folder.model}"]
        console.print_result(before, after, pairs, [*notes, *places])
    return Result(folder.path, before, after, lines, model, tokenizer, stopped, fallen + warnings, config)
