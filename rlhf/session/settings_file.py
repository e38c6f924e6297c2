"""Reads a user's YAML file of settings, for the command line and for Python alike."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.config.base import Settings
from rlhf.config.tree import merged
from rlhf.data.files import read_text
from rlhf.errors import UsageError
from rlhf.storage.own_runs import is_own
from rlhf.storage.run_settings import settings_of_run
from rlhf.utils.yaml_files import parse_yaml

FirstArgument = Settings | str | os.PathLike | None


def read_settings_file(path: Path) -> dict[str, Any]:
    settings = settings_of_run(path, is_own) or parse_yaml(read_text(path, "settings file"), str(path))
    if not isinstance(settings, dict | None):
        raise UsageError(f"{path} holds no settings. Write one `name: value` on each line.")
    return settings or {}


def with_overrides(first: FirstArgument, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a function whose first argument is a YAML file, a `Config` or nothing."""
    if isinstance(first, str | os.PathLike):
        return merged(read_settings_file(Path(first).expanduser()), overrides)
    if not isinstance(first, Settings | Mapping | None):
        raise UsageError(f"The first argument is a {type(first).__name__}. Give a YAML file, or settings by name.")
    return merged(dict(first or {}), overrides)
