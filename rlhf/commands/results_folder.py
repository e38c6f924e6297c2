"""The result of `rlhf evaluate`, and the folder that holds it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.errors import UsageError
from rlhf.metrics.summary import Metrics
from rlhf.runtime.processes import Runtime
from rlhf.session.export import refuse_to_overwrite
from rlhf.session.run_folder import fresh_output, json_lines
from rlhf.storage import disk

Row = dict[str, Any]

LONGEST_TEXT = 100_000  # characters of a prompt, a column or an episode's text in results.jsonl


@dataclass(frozen=True)
class Evaluation:
    output: Path  # the folder with summary.json and results.jsonl
    model: str
    baseline: str | None
    before: Metrics  # the baseline's `eval/` metrics; empty without a baseline
    after: Metrics  # the model's `eval/` metrics
    warnings: list[str]
    rows: list[Row] = field(repr=False)  # the lines of results.jsonl

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"} | {"output": str(self.output)}


def check_output(output: Path) -> None:
    refuse_to_overwrite(output)
    parent = next(filter(Path.exists, output.resolve().parents))
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"Cannot write to '{output}': '{parent}' is no writable folder. Change output.")


def output_folder(output: str | None, runtime: Runtime) -> Path:
    """Collective."""
    return Path(output or runtime.on_main(lambda: fresh_output("evaluations"))).resolve()


def write_results(result: Evaluation, other_files: Mapping[str, bytes] = {}) -> None:
    with disk.atomically(result.output) as draft:
        draft.mkdir(parents=True)
        (draft / "summary.json").write_text(json.dumps(result.summary(), indent=1), encoding="utf-8")
        (draft / "results.jsonl").write_text(json_lines(result.rows), encoding="utf-8")
        for name, content in other_files.items():
            (draft / name).write_bytes(content)
