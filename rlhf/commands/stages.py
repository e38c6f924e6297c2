"""Runs the commands as stages of a recipe, which may be started again and again in the same folder."""

import gc
import hashlib
import json
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, cast

from rlhf.commands.evaluate import evaluate, generate
from rlhf.commands.results_folder import Evaluation, Row
from rlhf.config.base import MAY_CHANGE
from rlhf.config.data import UTF_8, DataSettings
from rlhf.config.tree import Config, Tree
from rlhf.data.held_out import hashes, hold_out, unique_prompts
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts
from rlhf.models.saved_adapter import SavedAdapter
from rlhf.rl.trainer import train
from rlhf.session.export import write_checkpoint_model
from rlhf.storage import disk
from rlhf.supervised.trainer import SupervisedTrainer


def train_in(config: Tree) -> Path:
    """Only the folder is returned, so that the next stage has this one's memory."""
    output = (train(config) if isinstance(config, Config) else SupervisedTrainer(cast(Any, config)).run()).output
    gc.collect()
    return output


def evaluate_anew(folder: Path, settings: Mapping[str, Any]) -> Evaluation:
    """Each evaluation gets the next number, since an earlier one may be of another model or judge."""
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in count(1))
    return evaluate(**settings, output=next(path for path in numbered if not path.exists()))


def generate_once(folder: Path, settings: Mapping[str, Any], is_main: bool) -> list[Row]:
    """The rows are kept: other hardware would sample other text, and a stage that trains on it could not resume."""
    deciding = {name: value for name, value in settings.items() if name not in Config.marked(MAY_CHANGE)}
    if settings.get("prompts") is not None:
        data = DataSettings(**{name: value for name, value in settings.items() if name in DataSettings.model_fields})
        prompts = read_prompts(data.prompts, data.prompt_column, options=ReadOptions(data.encoding), is_quiet=True)
        deciding["prompts"] = prompts.digest()
    for name in settings.keys() & {"model", "baseline"}:  # an earlier stage may have trained it further
        if weights := _weight_files(settings[name]):
            deciding[name] = list(map(disk.checksum, weights))
    key = json.dumps(deciding, sort_keys=True, default=str)
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if path.exists():
        return json.loads(path.read_bytes())
    rows = generate(**settings)
    if is_main:
        with disk.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        disk.write_text(path, json.dumps(rows, indent=1))
    return rows


def _weight_files(model: Any) -> list[Path]:
    """Those of a model's folder, a run or a checkpoint."""
    if not isinstance(model, str | Path):
        return []
    folder = Path(model).expanduser()
    return sorted([*folder.glob("*.safetensors"), *folder.glob("model/*.safetensors")])


def save_whole_model(run: Path, output: Path, trust_remote_code: bool) -> None:
    has_adapter = SavedAdapter.find(str(run / "model"), None) is not None
    overrides = {"trust_remote_code": trust_remote_code}
    write_checkpoint_model(run, output, None, has_adapter, overrides)


def split_prompts(
    prompts: Any, eval_prompts: Any = None, prompt_column: str | None = None, encoding: str = UTF_8
) -> tuple[list[Row], list[Row]]:
    """The distinct prompts to train on and those that are held out, read and split as `rlhf train` does.

    Each row has only `prompt`. No prompt is in both lists.
    """
    data = DataSettings(prompts=prompts, eval_prompts=eval_prompts, prompt_column=prompt_column, encoding=encoding)
    options = ReadOptions(data.encoding)
    training = unique_prompts(read_prompts(data.prompts, prompt_column, options=options))
    if eval_prompts is None:
        training, held_out = hold_out(training)
    else:
        held_out = unique_prompts(read_prompts(data.eval_prompts, prompt_column, "eval_prompts", True, options=options))
    taken = set(hashes(held_out))
    others = training.select(row for row, value in enumerate(hashes(training)) if value not in taken)
    return _rows(others), _rows(held_out)


def _rows(prompts: Prompts) -> list[Row]:
    return [{"prompt": content} for content in prompts.contents()]
