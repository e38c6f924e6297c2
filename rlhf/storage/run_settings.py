"""A run folder's settings, wherever that folder now is, and whatever has happened to its config.yaml."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rlhf.errors import UsageError
from rlhf.storage.migrations import migrate
from rlhf.storage.run_files import CHAT_TEMPLATE, CONFIG, LOGS, command_of
from rlhf.utils.yaml_files import read_yaml

log = logging.getLogger(__name__)

DATA_SETTINGS = ("prompts", "eval_prompts", "data", "eval_data", "preferences", "eval_preferences")
OF_THE_WEIGHTS = ("lora", "top_layers", "load_in_4bit", "seed")  # a checkpoint means nothing with other values


def is_run_folder(folder: Path) -> bool:
    has_settings = (folder / CONFIG).is_file()
    has_checkpoint = any(folder.glob("checkpoints/iteration-*"))
    return (has_settings and (folder / LOGS[0]).exists()) or (
        has_checkpoint and (has_settings or bool(checkpoint_settings(folder)))
    )


def read_settings(folder: Path) -> dict[str, Any]:
    """Those of config.yaml, which the user may have edited. What it has lost is taken from the newest checkpoint."""
    kept = checkpoint_settings(folder)
    try:
        settings = read_yaml(folder / CONFIG)
    except UsageError:
        if kept is None:
            raise
        settings = None
    if kept is not None:
        if not is_whole(settings, kept):
            _point_out(folder / CONFIG)
            return kept
        settings |= {name: kept[name] for name in OF_THE_WEIGHTS if name in kept}
    if not _are_settings(settings):
        raise UsageError(f"{folder / CONFIG} is not a run's settings file. Restore it, or choose another folder.")
    return relocated(settings, folder)


def settings_of_run(path: Path, is_own: Callable[[Path, Mapping[str, Any]], bool]) -> dict[str, Any] | None:
    """None unless this is a run's config.yaml. Given to a command, it goes on in the folder that holds it.

    The user vouches for that file alone. So a checkpoint's settings stand in for it only in a run that `is_own`.
    """
    if path.name != CONFIG or not is_run_folder(path.parent):
        return None
    kept = checkpoint_settings(path.parent)
    if kept is not None and not is_own(path.parent, kept):
        settings = read_yaml(path)
        return relocated(settings, path.parent) if isinstance(settings, dict) else None
    with suppress(UsageError):
        if is_whole(settings := read_yaml(path), kept or {}):
            return relocated(settings, path.parent)
    return read_settings(path.parent)


def checkpoint_settings(folder: Path) -> dict[str, Any] | None:
    """The settings in its newest checkpoint. The first release's have none."""
    for state in checkpoint_states(folder):
        with suppress(KeyError, TypeError, ValueError):
            if _are_settings(settings := json.loads(state["settings"])):
                return relocated(settings, folder)
    return None


def checkpoint_states(folder: Path) -> Iterator[Mapping[str, Any]]:
    """Newest first, without their tensors. One that cannot be read is passed over."""
    for path in sorted(folder.glob("checkpoints/iteration-*/state.json"), reverse=True):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            document = json.loads(path.read_bytes())
            state = {key: value for key, value in dict(document["state"]).items() if key != "learner"}
            yield migrate(state, document["format_version"], path.parent)


def relocated(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """With the output, and the files that the run keeps, in this folder and not where the run was first written."""
    folder, written_to = folder.resolve(), settings.get("output")

    def moved(source: Any) -> Any:
        if isinstance(source, Mapping):
            return {name: moved(own) for name, own in source.items()}
        is_inside = isinstance(source, str) and isinstance(written_to, str) and Path(source).parent == Path(written_to)
        return str(folder / Path(source).name) if is_inside else source

    own = {name: moved(settings[name]) for name in DATA_SETTINGS if name in settings}
    if settings.get("chat_template") is not None:
        own["chat_template"] = str(folder / CHAT_TEMPLATE)
    return {**settings, **own, "output": str(folder)}


def is_whole(settings: Any, kept: Mapping[str, Any]) -> bool:
    def has_keys(found: Any, expected: Any) -> bool:
        return not isinstance(expected, dict) or (isinstance(found, dict) and expected.keys() <= found.keys())

    last = next(reversed(list(kept)), "")  # a file that is cut short may have begun its last branch
    return _are_settings(settings) and has_keys(settings, kept) and has_keys(settings.get(last), kept.get(last))


def _are_settings(settings: Any) -> bool:
    if not isinstance(settings, dict):
        return False
    rewards = settings.get("reward")
    has_specs = isinstance(rewards, list) and all(
        isinstance(own, dict) and isinstance(own.get("spec"), str) for own in rewards
    )
    return command_of(settings) != "train" or has_specs


@cache
def _point_out(path: Path) -> None:
    log.warning(f"{path} is missing or damaged, so the settings in the newest checkpoint are used.")
