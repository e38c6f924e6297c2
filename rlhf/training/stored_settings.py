"""Settings → config.yaml. Paths are stored whole, and data from memory as a file, so it repeats the run anywhere."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf import specs
from rlhf.config import ENTRIES, Config, dotted, merged
from rlhf.data.prompts import Prompts
from rlhf.data.sources import stored_source
from rlhf.hooks.loading import stored_entry
from rlhf.rewards.settings import RewardEntry
from rlhf.rewards.specs import stored_spec
from rlhf.training.inputs import Inputs
from rlhf.training.run_folder import RunFolder


def stored_model(model: Any) -> Any:
    if isinstance(model, str):
        return str(Path(model).resolve()) if Path(model).is_dir() else model
    return model if model is None else f"<{type(model).__name__} {getattr(model, 'name_or_path', '')}".strip() + ">"


def run_folder(config: Config, inputs: Inputs) -> RunFolder:
    output, files = Path(config.output or ""), {}

    def stored_data(source: Any, name: str, prompts: Prompts) -> str:
        if isinstance(source, str):
            return stored_source(source)
        files[f"{name}.jsonl"] = "".join(prompts.as_json_lines(config.prompt_column))
        return str(output / f"{name}.jsonl")

    def stored(entry: Any) -> dict[str, Any]:
        return (
            dict(entry) | {"spec": stored_spec(entry.spec)} if isinstance(entry, RewardEntry) else stored_entry(entry)
        )

    flat = dotted(dict(config))
    flat |= {name: [stored(entry) for entry in flat[name]] for name in ENTRIES}
    flat |= {name: stored_model(flat[name]) for name in ("model", "tokenizer")}
    flat["reducers"] = {name: specs.stored(reducer) for name, reducer in config.reducers.items()}
    flat["prompts"], envs = stored_data(config.prompts, "prompts", inputs.rows), inputs.stage.plan.envs
    if isinstance(sets := config.eval_prompts, Mapping):
        flat["eval_prompts"] = {n: stored_data(sets[n], f"eval_prompts.{n}", env.prompts) for n, env in envs.items()}
    elif sets is not None:
        flat["eval_prompts"] = stored_data(sets, "eval_prompts", envs[""].prompts)
    plain = json.loads(json.dumps(merged(flat), default=lambda value: f"<{type(value).__name__}>"))
    return RunFolder(output, plain, files)
