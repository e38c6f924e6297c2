"""What a run keeps of the runs before it: their lineage, and hashes of the prompts that any of them trained on."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlhf.config.tree import dotted
from rlhf.reports.lineage import ancestry
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk, prompt_hashes
from rlhf.storage.run_files import LINEAGE
from rlhf.storage.run_settings import parent_run


def trained_before(settings: Mapping[str, Any]) -> set[int]:
    """The hashes that the earlier stages have stored. A run that is resumed has a copy, with its own."""
    runs = (Path(run) for run in (settings.get("output"), parent_run(settings)) if run)
    return next(filter(None, map(prompt_hashes.of_run, runs)), None) or prompt_hashes.of_model(settings["model"])


def write_history(folder: RunFolder, trained: Iterable[int]) -> None:
    lineage = ancestry(folder.path, dotted(folder.settings))
    if lineage.stages:
        disk.write_text(folder.path / LINEAGE, json.dumps(lineage.as_json(), indent=1))
    prompt_hashes.write(folder.path, trained)
