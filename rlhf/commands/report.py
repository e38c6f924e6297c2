"""`rlhf report` writes the report of a run again, or one that compares several."""

from pathlib import Path
from typing import Any

from rlhf.errors import UsageError
from rlhf.reports import html
from rlhf.storage.run_files import folder_of


def report(*runs: Any, output: str | Path | None = None) -> Path:
    """Each run is a folder or a `Result`. Returns the file, by default report.html, in the run if there is only one."""
    if len(runs) == 1 and isinstance(runs[0], list | tuple):
        runs = tuple(runs[0])
    if not runs:
        raise UsageError("Give the runs to report on.")
    return html.report(list(map(folder_of, runs)), Path(output).expanduser() if output else None).resolve()
