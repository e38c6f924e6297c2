"""Settings → the parts of a supervised run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.config import dotted
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts, hold_out, read_prompts
from rlhf.metrics.console import show_notices
from rlhf.runtime.processes import Runtime
from rlhf.runtime.trackers import Tracker, tracker
from rlhf.supervised.preferences import Preferences
from rlhf.supervised.settings import RewardConfig, SftConfig, SupervisedConfig
from rlhf.supervised.sft import Sft
from rlhf.supervised.task import Task
from rlhf.training.inputs import point_out_overlap
from rlhf.training.resuming import checkpoint_to_resume
from rlhf.training.run_folder import RunFolder
from rlhf.training.setup import of_this_launch, require_the_same_everywhere, tokenizer_digest
from rlhf.training.stored_settings import run_folder


@dataclass(frozen=True)
class Parts:
    task: Task  # its `config` has every default resolved
    examples: list[Any]
    held_out: list[Any]
    overlap: int  # held-out rows whose prompt is also trained on
    trackers: list[Tracker]
    folder: RunFolder
    checkpoint: Path | None  # the one to resume from
    fingerprints: dict[str, str]


def set_up(config: SupervisedConfig, runtime: Runtime) -> Parts:
    """Collective."""
    show_notices(runtime.is_main, config.progress)
    data = _read(config)
    rows, *given = data.values()
    training, held_out = (rows, given[0]) if given else hold_out(rows, config.seed)
    overlap = point_out_overlap(training, {"": held_out}, config.evaluation.every != 0 and held_out is not training)
    trackers = [tracker(entry) for entry in config.report_to]
    config = config.model_copy(update=of_this_launch(config, runtime))
    assert isinstance(config, RewardConfig | SftConfig)
    task = Preferences(config, runtime) if isinstance(config, RewardConfig) else Sft(config, runtime)
    fingerprints = {"rows": training.digest(), "held-out rows": held_out.digest()}
    fingerprints["tokens or chat template"] = tokenizer_digest(task.tokenizer, task.stop_ids, True)

    examples = task.prepare(training, held_out)
    rate = config.learning_rate or task.default_learning_rate()
    task.config = task.config.model_copy(update={"learning_rate": rate})
    folder, fingerprints["weights"] = run_folder(task.config, data), task.fingerprint
    require_the_same_everywhere(dotted(folder.settings) | fingerprints, runtime)
    checkpoint = runtime.on_main(lambda: checkpoint_to_resume(folder, config))
    return Parts(task, *examples, overlap, trackers, folder, checkpoint, fingerprints)


def _read(config: SupervisedConfig) -> dict[str, Prompts]:
    """By setting: the data, and any held-out data."""
    labels = Labels(config.answer_column, getattr(config, "label_column", None))
    split = labels.preference if isinstance(config, RewardConfig) else labels.demonstration
    sources = {name: getattr(config, name) for name in (config.data_setting, f"eval_{config.data_setting}")}
    return {
        name: read_prompts(source, config.prompt_column, name, name != config.data_setting, split)
        for name, source in sources.items()
        if source is not None or name == config.data_setting
    }
