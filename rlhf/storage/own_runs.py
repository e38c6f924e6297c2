"""Records which runs the user has trained, and so can be trusted.

The record is kept outside the run folders, so a folder from someone else cannot forge it.
"""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.errors import brief
from rlhf.storage.run_files import HELD_OUT
from rlhf.storage.run_settings import relocated

log = logging.getLogger(__name__)

ANYWHERE = Path("/run")  # stands for the run's folder, so that a moved or copied run is still recognised


def remember(folder: Path, settings: Mapping[str, Any]) -> None:
    try:
        marker = _marker_file(folder, settings)
        marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker.touch()
    except (OSError, RuntimeError) as error:  # a batch job may have no home directory
        log.info(f"Cannot note that this run is yours ({brief(error)}). Evaluating it may need trust_remote_code.")


def is_own(folder: Path, settings: Mapping[str, Any]) -> bool:
    try:
        return _marker_file(folder, settings).is_file()
    except (OSError, RuntimeError):
        return False


def _marker_file(folder: Path, settings: Mapping[str, Any]) -> Path:
    """Returns the path of an empty file, named by a digest of all that determines what evaluating the run would do."""
    digest = hashlib.sha256(json.dumps(relocated(settings, ANYWHERE), sort_keys=True, default=str).encode())
    if (folder / HELD_OUT).is_file():
        digest.update((folder / HELD_OUT).read_bytes())
    return state_folder() / "own_runs" / digest.hexdigest()


def state_folder() -> Path:
    """Raises a RuntimeError if the user has no home directory."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "rlhf")
