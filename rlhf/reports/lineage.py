"""A model's lineage: its base, and each run that has trained it since. It holds no path, as it may be uploaded."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.errors import UsageError
from rlhf.reports.public import public
from rlhf.reports.run import StoredRun, read
from rlhf.reports.verdict import verdict_of
from rlhf.storage.positions import first_iteration
from rlhf.storage.run_files import LINEAGE, MODEL_NOTE, model_iteration
from rlhf.storage.run_settings import parent_run

MOST_STAGES = 1000  # a folder from elsewhere may name itself as its parent


class Stage(NamedTuple):
    run: str
    method: str
    iterations: str
    data: str
    result: str


class Lineage(NamedTuple):
    base: str
    stages: list[Stage]

    def as_json(self) -> dict[str, Any]:
        return {"base": self.base, "stages": [stage._asdict() for stage in self.stages]}

    @staticmethod
    def from_json(value: Any) -> "Lineage":
        stages = [Stage(*(str(stage[field]) for field in Stage._fields)) for stage in value["stages"][:MOST_STAGES]]
        return Lineage(str(value["base"]), stages)


def lineage_of(run: StoredRun, depth: int = 0) -> Lineage:
    """With the run itself as the last stage."""
    settings = run.settings
    earlier = ancestry(run.folder, settings, depth)
    method = public(settings.get("algorithm", run.command))
    data = next((public(settings[name]) for name in ("prompts", "data", "preferences") if name in settings), "")
    own = Stage(run.folder.name, method, f"{run.first + 1} to {run.last}", data, verdict_of(run).headline)
    return Lineage(earlier.base, [*earlier.stages, own])


def ancestry(folder: Path, settings: Mapping[str, Any], depth: int = 0) -> Lineage:
    """The stages before the run in this folder. It keeps a copy, since they may be deleted."""
    unreadable = (OSError, ValueError, KeyError, TypeError, RecursionError, UsageError)
    model = Path(str(settings.get("model")))
    branch_from = settings.get("branch_from")
    with suppress(*unreadable):
        return Lineage.from_json(json.loads((folder / LINEAGE).read_bytes()))
    if not branch_from:
        with suppress(*unreadable):
            return Lineage.from_json(json.loads((model / MODEL_NOTE).read_bytes())["lineage"])
    if (parent := parent_run(settings)) and depth < MOST_STAGES:
        with suppress(*unreadable):
            last = first_iteration(branch_from) if branch_from else model_iteration(model) or 0
            return lineage_of(read(parent).until(last), depth + 1)
    prefix = "./" if model.is_absolute() else ""  # or a folder's name would pass for one on the hub
    return Lineage(prefix + public(settings.get("model")), [])


def whose_before(lineage: Lineage) -> str:
    """Says which model the last stage's first evaluation is of."""
    if len(lineage.stages) < 2:
        return f"“Before” is the base model, {lineage.base}."
    stage = lineage.stages[-2]
    last = stage.iterations.rpartition(" ")[2]
    return f"“Before” is the model of the run {stage.run} after its iteration {last}, and not the base model."
