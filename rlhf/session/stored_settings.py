"""Prepares the settings for config.yaml: absolute paths, and in-memory data as files, so that it repeats the run."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.config.hooks import HookEntry
from rlhf.config.model import MODELS
from rlhf.config.rewards import RewardEntry
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.tree import ENTRIES, SINGLE_ENTRIES, Tree, dotted, merged
from rlhf.data.held_out import HeldOut, as_json_lines
from rlhf.data.sources import is_list_of_sources, stored_source
from rlhf.hooks.loading import stored_entry
from rlhf.redaction import masked
from rlhf.rewards.specs import stored_spec
from rlhf.session.run_folder import RunFolder
from rlhf.storage.run_files import CHAT_TEMPLATE, HELD_OUT, is_stored_data
from rlhf.utils import specs


def stored_model(model: Any) -> Any:
    """Returns a folder's absolute path, a hub name, or a `<placeholder>` for a loaded model or tokenizer."""
    if isinstance(model, str):
        return str(Path(model).resolve()) if Path(model).is_dir() else model
    return model if model is None else f"<{type(model).__name__} {getattr(model, 'name_or_path', '')}".strip() + ">"


def run_folder(
    config: Tree, given: RuntimeSettings, sets: Mapping[str, HeldOut], held_out: HeldOut, tokenizer: Any
) -> RunFolder:
    """Builds the run's `RunFolder`, and writes nothing. `sets` has each data setting's rows, by the name of their set.

    The device and the precision are stored as they were `given`, so that config.yaml works on other hardware.
    """
    flat = dotted(dict(config))
    flat.update(device=given.device, precision=given.precision)
    data = {f"{setting}.{name}".rstrip("."): rows for setting in sets for name, rows in sets[setting].items()}
    files = {HELD_OUT: "".join(as_json_lines(held_out))}
    output = Path(flat["output"] or "")

    def stored_data(source: Any, name: str) -> Any:
        if isinstance(source, Mapping) and name in data:  # a set of a mixture, with its weight
            return {**source, "source": stored_data(source["source"], name)}
        if isinstance(source, Mapping):
            return {key: stored_data(named_source, f"{name}.{key}") for key, named_source in source.items()}
        # A branch keeps its own copy of the rows that its parent was given in memory.
        is_file = isinstance(source, str) and is_stored_data(Path(source))
        is_parents = is_file and flat["branch_from"] and Path(source).parent != output
        if isinstance(source, str | os.PathLike | None) and not is_parents:
            return source and stored_source(source)
        if is_list_of_sources(source) and all(isinstance(item, str | os.PathLike) for item in source):
            return list(map(stored_source, source))
        files[f"{name}.jsonl"] = "".join(data[name].as_json_lines(flat["prompt_column"]))
        return str(output / f"{name}.jsonl")

    def stored(entry: Any) -> dict[str, Any]:
        if isinstance(entry, RewardEntry):
            return dict(entry) | {"spec": stored_spec(entry.spec)}
        return stored_entry(entry)

    flat |= {name: [stored(entry) for entry in flat[name]] for name in ENTRIES if name in flat}
    flat |= {name: stored(flat[name]) for name in SINGLE_ENTRIES if isinstance(flat.get(name), HookEntry)}
    flat |= {name: stored_model(flat[name]) for name in (*MODELS, "tokenizer") if name in flat}
    if "reducers" in flat:
        flat["reducers"] = {name: specs.stored(reducer) for name, reducer in flat["reducers"].items()}
    flat |= {name: stored_data(flat[name], name) for name in sets}
    if flat["chat_template"] is not None:
        files[CHAT_TEMPLATE] = tokenizer.get_chat_template()
        flat["chat_template"] = str(output / CHAT_TEMPLATE)
    plain = json.loads(json.dumps(merged(flat), default=lambda value: f"<{type(value).__name__}>"))
    return RunFolder(output, masked(plain), files)
