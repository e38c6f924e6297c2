"""A run folder, as a report reads it. Whatever a crash has left of it is enough."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from rlhf.config import dotted
from rlhf.errors import UsageError, brief
from rlhf.run_files import LOGS, Record, command_of, model_iteration, records, without_keywords

Figures = dict[str, float]  # those that are null are left out
# Only the run itself can tell `running` from `stopped`.
State = Literal["finished", "running", "stopped", "unfinished"]


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # by dotted name
    lines: dict[int, Figures]  # by iteration, in order. A parallel evaluation has joined its iteration
    samples: list[Record]
    warnings: list[Record]
    state: State
    damaged: int  # lines that could not be read

    @property
    def command(self) -> str:
        return command_of(self.settings)

    @property
    def last(self) -> int:
        return max(self.lines, default=0)

    def series(self, key: str) -> dict[int, float]:
        return {iteration: line[key] for iteration, line in self.lines.items() if key in line}

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for line in self.lines.values() for key in line))

    def evaluations(self) -> dict[int, Figures]:
        """By iteration, without the prefix `eval/`."""
        key = "eval/reward/mean" if self.command == "train" else "eval/loss"
        return {
            iteration: {name.removeprefix("eval/"): value for name, value in line.items() if name.startswith("eval/")}
            for iteration, line in self.lines.items()
            if key in line
        }

    def until(self, iteration: int) -> Self:
        return replace(
            self,
            lines={number: line for number, line in self.lines.items() if number <= iteration},
            samples=[sample for sample in self.samples if sample["iteration"] <= iteration],
            warnings=[warning for warning in self.warnings if warning["iteration"] <= iteration],
        )


def read(folder: Path, otherwise: State = "unfinished") -> Run:
    """`otherwise` is its state unless it has finished."""
    try:
        settings = yaml.safe_load((folder / "config.yaml").read_bytes())
        logs = [list(records(folder / name)) for name in LOGS]
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"'{folder}' is no run folder ({brief(error)}). Give the output of a run.") from None
    if not isinstance(settings, dict) or not (folder / LOGS[0]).exists():
        raise UsageError(f"'{folder}' is no run folder: it lacks the settings or {LOGS[0]}. Give the output of a run.")
    metrics, samples, warnings = ([record for record in log if record] for log in logs)
    lines: dict[int, Figures] = {}
    for line in sorted(metrics, key=lambda line: line["iteration"]):
        lines.setdefault(line["iteration"], {}).update((key, own) for key, own in line.items() if is_figure(own))
    state = "finished" if model_iteration(folder / "model") == max(lines, default=-1) else otherwise
    damaged = sum(log.count(None) for log in logs)
    return Run(folder.resolve().name, without_keywords(dotted(settings)), lines, samples, warnings, state, damaged)


def is_figure(value: Any) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 1e300)
