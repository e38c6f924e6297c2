"""Which runs the user has trained themselves. The proof is kept outside the runs, where no received folder reaches."""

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

ANYWHERE = Path("/run")  # so that a run is the same after a move or a copy


def remember(folder: Path, settings: Mapping[str, Any]) -> None:
    try:
        proof = _proof(folder, settings)
        proof.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        proof.touch()
    except (OSError, RuntimeError) as error:  # a job may have no home
        log.info(f"Cannot note that this run is yours ({brief(error)}). Evaluating it may need trust_remote_code.")


def is_own(folder: Path, settings: Mapping[str, Any]) -> bool:
    try:
        return _proof(folder, settings).is_file()
    except (OSError, RuntimeError):
        return False


def _proof(folder: Path, settings: Mapping[str, Any]) -> Path:
    """An empty file, named by all that says what an evaluation of the run would do."""
    digest = hashlib.sha256(json.dumps(relocated(settings, ANYWHERE), sort_keys=True, default=str).encode())
    if (folder / HELD_OUT).is_file():
        digest.update((folder / HELD_OUT).read_bytes())
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "rlhf", "own_runs", digest.hexdigest())
