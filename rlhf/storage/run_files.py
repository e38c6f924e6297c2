"""Reading a run folder's files, also while they are being written."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

CONFIG = "config.yaml"
HELD_OUT = "held_out.jsonl"
CHAT_TEMPLATE = "chat_template.jinja"
MODEL_NOTE = "rlhf.json"
LOGS = ("metrics.jsonl", "samples.jsonl", "warnings.jsonl")

Record = dict[str, Any]


def command_of(settings: Mapping[str, Any]) -> str:
    """Which one a run with these settings belongs to."""
    return "train-reward" if "preferences" in settings else "sft" if "data" in settings else "train"


def is_stored_data(path: Path) -> bool:
    """Whether a run wrote this file, to keep the data that it was given in memory."""
    is_named_so = re.fullmatch(r"(eval_)?(prompts|data|preferences)(\.[\w-]+)?\.jsonl", path.name)
    return bool(is_named_so) and all(path.with_name(name).is_file() for name in (CONFIG, *LOGS))


def model_iteration(model: Path) -> int | None:
    """After how many iterations this model folder was saved."""
    try:
        return int(json.loads((model / MODEL_NOTE).read_bytes())["iteration"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def records(log: Path) -> Iterator[Record | None]:
    """None for a damaged line. A last line without its newline was cut off by a crash, and is left out."""
    for line in log.read_bytes().split(b"\n")[:-1] if log.exists() else ():
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        yield record if isinstance(record, dict) and type(record.get("iteration")) is int else None


def without_keywords(value: Any) -> Any:
    """Settings that are fit to be passed on. A reward's or a hook's keywords may hold a secret."""
    if isinstance(value, Mapping):
        return {key: without_keywords(inner) for key, inner in value.items() if key != "kwargs"}
    return [without_keywords(item) for item in value] if isinstance(value, list) else value
