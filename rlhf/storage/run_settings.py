"""Reads a run's settings, even if its folder has moved or its config.yaml is damaged."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rlhf.errors import UsageError
from rlhf.storage.migrations import State, migrate
from rlhf.storage.run_files import CHAT_TEMPLATE, CONFIG, LOGS, command_of
from rlhf.utils.yaml_files import read_yaml

log = logging.getLogger(__name__)

DATA_SETTINGS = ("prompts", "eval_prompts", "data", "eval_data", "preferences", "eval_preferences")
DEFINE_THE_WEIGHTS = ("lora", "top_layers", "load_in_4bit", "seed")  # a checkpoint is useless with other values
HEADER = {"settings", "fingerprints", "reward_fingerprints"}  # what is read of a checkpoint before it is verified


def is_run_folder(folder: Path) -> bool:
    has_checkpoint = any(folder.glob("checkpoints/iteration-*"))
    if (folder / CONFIG).is_file():
        return has_checkpoint or (folder / LOGS[0]).exists()
    return bool(checkpoint_settings(folder))


def parent_run(settings: Mapping[str, Any]) -> Path | None:
    """The run that a run with these settings branches from, or whose `model/` it starts from."""
    if branch_from := settings.get("branch_from"):
        return Path(branch_from).parent.parent
    model = settings.get("model")
    if isinstance(model, str) and Path(model).name == "model" and is_run_folder(Path(model).parent):
        return Path(model).parent
    return None


def read_settings(folder: Path) -> dict[str, Any]:
    """Reads config.yaml, which the user may have edited. If it is damaged, the newest checkpoint stands in."""
    checkpointed = checkpoint_settings(folder)
    if checkpointed is None:
        settings = read_yaml(folder / CONFIG)
        if not _are_settings(settings):
            raise UsageError(f"{folder / CONFIG} is not a run's settings file. Restore it, or choose another folder.")
    elif has_intact_config(folder):
        fixed = {name: checkpointed[name] for name in DEFINE_THE_WEIGHTS if name in checkpointed}
        settings = read_yaml(folder / CONFIG) | fixed
    else:
        _warn_once(folder / CONFIG)
        return checkpointed
    return relocated(settings, folder)


def settings_of_run(path: Path, is_own: Callable[[Path, Mapping[str, Any]], bool]) -> dict[str, Any] | None:
    """Reads a settings file if it is a run's config.yaml, so that the command continues that run. Else returns None.

    The user vouches for that file alone. So a checkpoint's settings stand in for it only in a run that `is_own`.
    """
    folder = path.parent
    if path.name != CONFIG or not is_run_folder(folder):
        return None
    checkpointed = checkpoint_settings(folder)
    is_trusted = checkpointed is None or is_own(folder, checkpointed)
    if is_trusted and not has_intact_config(folder):
        return read_settings(folder)
    settings = read_yaml(path)
    return relocated(settings, folder) if isinstance(settings, dict) else None


def checkpoint_settings(folder: Path) -> dict[str, Any] | None:
    """Returns the settings in the newest checkpoint. The first release's checkpoints have none."""
    for state in checkpoint_states(folder):
        with suppress(TypeError, ValueError):
            if _are_settings(settings := json.loads(state["settings"])):
                return relocated(settings, folder)
    return None


def checkpoint_states(folder: Path) -> Iterator[State]:
    """Yields the checkpoints' states without tensors, newest first.

    One that is unreadable or lacks a key of `HEADER` is skipped here. Resuming reports what is wrong with it.
    """
    yield from filter(None, map(state_header, sorted(folder.glob("checkpoints/iteration-*"), reverse=True)))


def state_header(checkpoint: Path) -> State | None:
    """One checkpoint's state without tensors, if it can be read."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        document = json.loads((checkpoint / "state.json").read_bytes())
        state = dict(document["state"])
        state.pop("learner", None)
        if migrate(state, document["format_version"], checkpoint).keys() >= HEADER:
            return state
    return None


def relocated(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Points the output, and the files that the run stores, at this folder instead of the one it was written to."""
    folder = folder.resolve()
    written_to = settings.get("output")

    def moved(source: Any) -> Any:
        if isinstance(source, Mapping):
            return {name: moved(inner) for name, inner in source.items()}
        is_inside = isinstance(source, str) and isinstance(written_to, str) and Path(source).parent == Path(written_to)
        return str(folder / Path(source).name) if is_inside else source

    paths = {name: moved(settings[name]) for name in DATA_SETTINGS if name in settings}
    if settings.get("chat_template") is not None:
        paths["chat_template"] = str(folder / CHAT_TEMPLATE)
    return {**settings, **paths, "output": str(folder)}


def has_intact_config(folder: Path) -> bool:
    """Whether config.yaml can be read, and has every key that the newest checkpoint's settings have."""
    checkpointed = checkpoint_settings(folder) or {}
    try:
        settings = read_yaml(folder / CONFIG)
    except UsageError:
        return False

    def has_keys(actual: Any, expected: Any) -> bool:
        return not isinstance(expected, dict) or (isinstance(actual, dict) and expected.keys() <= actual.keys())

    last = next(reversed(checkpointed), "")  # a truncated file may end within its last group
    return (
        _are_settings(settings)
        and has_keys(settings, checkpointed)
        and has_keys(settings.get(last), checkpointed.get(last))
    )


def _are_settings(settings: Any) -> bool:
    if not isinstance(settings, dict):
        return False
    rewards = settings.get("reward")
    has_specs = isinstance(rewards, list) and all(
        isinstance(entry, dict) and isinstance(entry.get("spec"), str) for entry in rewards
    )
    return command_of(settings) != "train" or has_specs


@cache
def _warn_once(path: Path) -> None:
    log.warning(f"{path} is missing or damaged, so the settings in the newest checkpoint are used.")
