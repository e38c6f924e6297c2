"""Names a run folder's files, and reads them, also while they are being written."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

CONFIG = "config.yaml"
HELD_OUT = "held_out.jsonl"
CHAT_TEMPLATE = "chat_template.jinja"
LINEAGE = "lineage.json"
TRAINED_PROMPTS = "trained_prompts.npy"
MODEL_NOTE = "rlhf.json"
LOGS = ("metrics.jsonl", "samples.jsonl", "warnings.jsonl")
# A run stores all its settings, so the first of these that it has tells its command.
TELLING_SETTINGS = {"loss_type": "dpo", "desirable_weight": "kto", "preferences": "train-reward", "data": "sft"}

Record = dict[str, Any]


def command_of(settings: Mapping[str, Any]) -> str:
    """Returns the command that a run with these settings belongs to."""
    return next((command for name, command in TELLING_SETTINGS.items() if name in settings), "train")


def folder_of(run: Any) -> Path:
    """Wherever a run's folder is asked for, its `Result` will do."""
    return Path(getattr(run, "output", run)).expanduser()


def is_stored_data(path: Path) -> bool:
    """Whether a run wrote this file, to keep the data that it was given in memory."""
    has_data_name = re.fullmatch(r"(eval_)?(prompts|data|preferences)(\.[\w-]+)?\.jsonl", path.name)
    return bool(has_data_name) and all(path.with_name(name).is_file() for name in (CONFIG, *LOGS))


def model_iteration(model: Path) -> int | None:
    """Returns the iteration after which this model folder was saved, or None if its note cannot be read."""
    try:
        return int(json.loads((model / MODEL_NOTE).read_bytes())["iteration"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def records(log: Path) -> Iterator[Record | None]:
    """Yields each line of a log, or None for a damaged one. A last line that a crash has cut off is left out."""
    for line in log.read_bytes().split(b"\n")[:-1] if log.exists() else ():
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        yield record if isinstance(record, dict) and type(record.get("iteration")) is int else None


def without_kwargs(value: Any) -> Any:
    """Removes every `kwargs` from settings that are passed on, since a reward's or a hook's may hold a secret."""
    if isinstance(value, Mapping):
        return {key: without_kwargs(inner) for key, inner in value.items() if key != "kwargs"}
    return [without_kwargs(item) for item in value] if isinstance(value, list) else value
