"""This reads a run folder for a report. Whatever a crash has left of the folder is enough."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from rlhf.config.tree import dotted
from rlhf.episode import ENVIRONMENT
from rlhf.errors import UsageError, brief
from rlhf.metrics.changes import MARK, changed_after, changes_in
from rlhf.metrics.regressions import PART, WEIGHT, without_prefix
from rlhf.redaction import masked
from rlhf.storage.positions import first_iteration
from rlhf.storage.run_files import CONFIG, LOGS, Record, command_of, model_iteration, records, without_kwargs
from rlhf.storage.run_settings import checkpoint_settings, read_settings
from rlhf.utils.yaml_files import read_yaml

FINGERPRINTS = "fingerprints.json"

Metrics = dict[str, float]  # null metrics are left out
# Only the run itself can tell `running` from `stopped`.
State = Literal["finished", "running", "stopped", "unfinished"]


@dataclass(frozen=True)
class StoredRun:
    name: str
    settings: dict[str, Any]  # by dotted name
    lines: dict[int, Metrics]  # by iteration, in order. A parallel evaluation is merged into its iteration
    samples: list[Record]
    warnings: list[Record]
    state: State
    damaged: int  # how many lines could not be read
    fingerprints: dict[str, Any] = field(default_factory=dict)  # of what its scores depend on, if it has stored them
    folder: Path = field(default_factory=Path)

    @property
    def command(self) -> str:
        return command_of(self.settings)

    @property
    def first(self) -> int:
        """The iteration before its first. Only that of a branch is not 0."""
        return first_iteration(self.settings.get("branch_from"))

    @property
    def last(self) -> int:
        return max(self.lines, default=self.first)

    def series(self, key: str) -> dict[int, float]:
        return {iteration: line[key] for iteration, line in self.lines.items() if key in line}

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for line in self.lines.values() for key in line))

    def evaluations(self) -> dict[int, Metrics]:
        """The metrics by iteration, without the prefix `eval/`. Each holds only what can be compared with the last."""
        key = "eval/reward/mean" if self.command == "train" else "eval/loss"
        evaluations = {iteration: without_prefix(line) for iteration, line in self.lines.items() if key in line}
        changes = changes_in(evaluations[max(evaluations)]) if evaluations else {}
        return {
            iteration: {name: value for name, value in metrics.items() if iteration > changed_after(name, changes)}
            for iteration, metrics in evaluations.items()
        }

    def breaks(self, key: str) -> list[float]:
        """The iterations after which a resume changed how this metric is measured."""
        prefix = _prefix(key)
        changes = (changes_in({mark: value}, prefix) for mark, value in self._marks if _prefix(mark) == prefix)
        return sorted({changed_after(key.removeprefix(prefix), change) for change in changes} - {-1})

    @cached_property
    def _marks(self) -> set[tuple[str, float]]:
        """Each distinct `changed_after` key and value in the log."""
        return {(key, value) for line in self.lines.values() for key, value in line.items() if key.endswith(MARK)}

    @property
    def was_edited(self) -> bool:
        return bool(self.breaks("reward/mean") or self.breaks("eval/reward/mean"))

    def until(self, iteration: int) -> Self:
        return replace(
            self,
            lines={number: line for number, line in self.lines.items() if number <= iteration},
            samples=[sample for sample in self.samples if sample["iteration"] <= iteration],
            warnings=[warning for warning in self.warnings if warning["iteration"] <= iteration],
        )


def _prefix(key: str) -> str:
    return "eval/" if key.startswith("eval/") else ""


def read(folder: Path, otherwise: State = "unfinished") -> StoredRun:
    """`otherwise` is the run's state if it has not finished."""
    try:
        settings = masked(read_settings(folder) if checkpoint_settings(folder) else read_yaml(folder / CONFIG))
        logs = [list(records(folder / name)) for name in LOGS]
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"'{folder}' is no run folder ({brief(error)}). Give the output of a run.") from None
    if not isinstance(settings, dict) or not (folder / LOGS[0]).exists():
        raise UsageError(f"'{folder}' is no run folder: it lacks the settings or {LOGS[0]}. Give the output of a run.")
    metrics, samples, warnings = ([record for record in log if record] for log in logs)
    lines: dict[int, Metrics] = {}
    for line in sorted(metrics, key=lambda line: line["iteration"]):
        line |= _missing_weights(line, settings)
        lines.setdefault(line["iteration"], {}).update((key, value) for key, value in line.items() if is_number(value))
    state = "finished" if model_iteration(folder / "model") == max(lines, default=-1) else otherwise
    damaged = sum(log.count(None) for log in logs)
    shown_settings = without_kwargs(dotted(settings))
    folder = folder.resolve()
    return StoredRun(
        folder.name, shown_settings, lines, samples, warnings, state, damaged, _fingerprints(folder), folder
    )


def _missing_weights(line: Record, settings: dict[str, Any]) -> dict[str, Any]:
    """The rewards' weights, for a logged evaluation without them. Its first parts are the rewards, in order."""
    parts = [key for key in line if key.startswith(f"eval/{PART}") and not key.endswith(("_low", "_high"))]
    entries = settings.get("reward")
    if not parts or any(key.endswith(WEIGHT) for key in parts) or not isinstance(entries, list):
        return {}
    weights = [entry.get("weight", 1) if isinstance(entry, dict) else 1 for entry in entries]
    if settings.get(ENVIRONMENT):
        weights.append(1)
    return {key + WEIGHT: weight for key, weight in zip(parts, weights, strict=False)} if len(weights) > 1 else {}


def _fingerprints(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((folder / FINGERPRINTS).read_bytes()))
    return {}


def is_number(value: Any) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 1e300)
