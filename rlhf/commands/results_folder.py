"""The result of `rlhf evaluate`, and the folder that holds it."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.errors import UsageError
from rlhf.metrics.regressions import without_prefix
from rlhf.metrics.summary import Metrics, prefixed
from rlhf.reports import html, notebook
from rlhf.reports.gate import within
from rlhf.runtime.processes import Runtime
from rlhf.session.export import refuse_to_overwrite
from rlhf.session.run_folder import fresh_output, json_lines
from rlhf.storage import disk

Row = dict[str, Any]

RESULTS = "results.jsonl"
LONGEST_TEXT = 100_000  # characters of a prompt, a column or an episode's text in results.jsonl


@dataclass(frozen=True)
class Evaluation:
    output: Path  # the folder with report.html, summary.json and results.jsonl
    model: str
    baseline: str | None
    before: Metrics  # the baseline's `eval/` metrics; empty without a baseline
    after: Metrics  # the model's `eval/` metrics
    warnings: list[str]
    verdict: str
    passed: bool | None  # whether all that `require` asks for holds; None if it asks for nothing
    unmet: list[str]  # a sentence for each requirement that does not
    rows: list[Row] = field(repr=False)  # the lines of results.jsonl
    sets: list[str] = field(default_factory=list)  # a suite's. The keys of each one's metrics begin with `eval/NAME/`

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"} | {"output": str(self.output)}

    @property
    def headings(self) -> list[str]:
        return ["baseline", "model"] if self.baseline else ["model"]

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        tables = {
            name: [prefixed("eval", within(name, without_prefix(side))) for side in (self.before, self.after)]
            for name in self.sets or [""]
        }
        return notebook.result_html([self.verdict, *self.unmet, *self.warnings], tables, self.headings)


def check_output(output: Path) -> None:
    refuse_to_overwrite(output)
    parent = next(filter(Path.exists, output.resolve().parents))
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"Cannot write to '{output}': '{parent}' is no writable folder. Change output.")


def output_folder(output: str | None, runtime: Runtime) -> Path:
    """Collective."""
    return Path(output or runtime.on_main(lambda: fresh_output("evaluations"))).resolve()


def write_results(result: Evaluation, page: bytes) -> None:
    with disk.atomically(result.output) as draft:
        draft.mkdir(parents=True)
        (draft / "summary.json").write_text(json.dumps(result.summary(), indent=1), encoding="utf-8")
        (draft / RESULTS).write_text(json_lines(result.rows), encoding="utf-8")
        (draft / html.NAME).write_bytes(page)
