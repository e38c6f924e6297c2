"""Sets up a supervised run: reads and splits the data, loads the model, and finds the checkpoint to resume."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.config.supervised import SftConfig, SupervisedConfig
from rlhf.config.tree import dotted
from rlhf.data.held_out import hashes, hold_out, unique_rows
from rlhf.data.labels import Labels
from rlhf.data.mixture import Mixture, read_sets
from rlhf.data.prompts import Prompts, ReadOptions
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import warn_of_overlap
from rlhf.hooks import reducers
from rlhf.hooks.events import CallbackSetup
from rlhf.hooks.interfaces import Callback
from rlhf.hooks.loading import make_all
from rlhf.runtime.processes import Runtime
from rlhf.runtime.trackers import tracker
from rlhf.session.branch import branch_of
from rlhf.session.fingerprints import REFERENCE, RunIdentity, tokenizer_digest
from rlhf.session.history import trained_before
from rlhf.session.launch import launch_settings, require_same_on_all_ranks
from rlhf.session.resume import checkpoint_to_resume
from rlhf.session.session import SessionSetup
from rlhf.session.stored_data import StoredData
from rlhf.session.stored_settings import run_folder
from rlhf.storage.positions import first_iteration
from rlhf.storage.run_settings import read_settings
from rlhf.supervised.dpo import Dpo
from rlhf.supervised.kto import Kto
from rlhf.supervised.preferences import Preferences
from rlhf.supervised.schedule import Schedule
from rlhf.supervised.sft import Sft
from rlhf.supervised.task import Task

TASKS: dict[str, Callable[[Any, Runtime], Task]] = {"sft": Sft, "dpo": Dpo, "kto": Kto, "train-reward": Preferences}
# These are the names of the data's fingerprints.
ROWS = "rows"
HELD_OUT_ROWS = "held-out rows"


class Data(NamedTuple):
    given: dict[str, Prompts]  # by data setting
    training: Prompts
    held_out: Prompts
    stored: StoredData


class Inputs(NamedTuple):
    """All that a run can know before it loads any weights."""

    task: Task  # its `config` has every default resolved, but for those of the launch
    data: Data
    examples: list[Any]
    held_out: list[Any]
    schedule: Schedule
    overlap: int  # held-out rows whose prompt is also trained on
    trained_hashes: set[int]  # of the prompts that this run or an earlier stage trains on


def read_inputs(config: SupervisedConfig, runtime: Runtime) -> Inputs:
    data = read_data(config)
    given, training, held_out, stored = data
    has_one_prompt = len(given) == 1 and training is given[config.data_setting]  # `hold_out` has warned of that
    trained = trained_before(dict(config)).union(hashes(training))
    overlap = warn_of_overlap(trained, {"": held_out}, config.evaluation.every != 0 and not has_one_prompt)
    task = TASKS[config.command](config, runtime)
    with stored.explaining_misrenderings():
        if isinstance(task, Sft):
            stored.refuse_if_misrendered(task.encoder, [training, held_out], task.answer_column)
        examples, held_out_examples = task.encode(training, held_out)
    learning_rate = config.learning_rate or task.default_learning_rate()
    task.config = task.config.model_copy(update={"learning_rate": learning_rate})
    schedule = Schedule(examples, training, task.groups, config, _schedule_start(config, data))
    return Inputs(task, data, examples, held_out_examples, schedule, overlap, trained)


def _schedule_start(config: SupervisedConfig, data: Data) -> int:
    """A branch on other rows, or in other batches, counts its epochs from where it branches."""
    state = data.stored.continued
    if not data.stored.state and config.branch_from:
        checkpoint = Path(config.branch_from)
        has_same_rows = state.get("fingerprints", {}).get(ROWS) == data.training.digest()
        if not has_same_rows or read_settings(checkpoint.parents[1]).get("batch_size") != config.batch_size:
            return first_iteration(config.branch_from)
    return state.get("trainer", {}).get("schedule_start", 0)


def set_up(inputs: Inputs, runtime: Runtime) -> SessionSetup:
    """Collective: find the checkpoint to resume, and load the model. Nothing is written yet."""
    task = inputs.task
    data = inputs.data
    given = task.config
    trackers = [tracker(entry) for entry in given.report_to]
    callbacks = make_all(given.callbacks, Callback)
    reducer_table = reducers.table(given.reducers)
    config = task.config = given.model_copy(update=launch_settings(given, runtime))
    sets = {setting: rows.parts for setting, rows in data.given.items()}
    folder = run_folder(config, given, sets, dict(data.held_out.parts), task.tokenizer)
    fingerprints = _data_fingerprints(data.training, data.held_out)
    fingerprints["tokens or chat template"] = tokenizer_digest(task.tokenizer, task.fingerprinted_stop_ids, True)
    require_same_on_all_ranks(dotted(folder.settings) | fingerprints, runtime)
    checkpoint = runtime.on_main(lambda: checkpoint_to_resume(folder, config))
    branch = None if checkpoint else runtime.on_main(lambda: branch_of(folder, config))

    task.load()
    fingerprints |= {"weights": task.fingerprint, REFERENCE: task.reference_fingerprint}
    require_same_on_all_ranks(fingerprints, runtime)
    return SessionSetup(
        config,
        inputs.schedule.start + inputs.schedule.steps,
        folder,
        checkpoint,
        branch,
        inputs.trained_hashes,
        RunIdentity(fingerprints, {}, list(task.stop_ids), list(task.fingerprinted_stop_ids)),
        trackers,
        CallbackSetup(callbacks, reducer_table, config, task.model, task.tokenizer, runtime.rank),
    )


def read_data(config: SupervisedConfig, is_quiet: bool = False) -> Data:
    labels = Labels(config.answer_column, getattr(config, "label_column", None))
    split = labels.demonstration if isinstance(config, SftConfig) else labels.preference
    options = ReadOptions(config.encoding)
    read = partial(read_sets, column=config.prompt_column, options=options, is_quiet=is_quiet)
    name = config.data_setting
    eval_name = f"eval_{name}"
    source = getattr(config, name)
    eval_source = getattr(config, eval_name)
    stored = StoredData(config.output, (source, eval_source), config.prompt_column, options, labels, config.branch_from)
    with stored.explaining_refusals():
        rows = read(source, setting=name, split=split)
        data = {name: rows}
        if eval_source is not None:
            data[eval_name] = read(eval_source, setting=eval_name, held_out=True, split=split)
    if eval_source is not None:
        training, held_out = data.values()
    elif seeded := stored.seeded_split(rows, HELD_OUT_ROWS, config.seed, by_columns=False):
        training, held_out = seeded
    elif isinstance(rows, Mixture):
        training, splits = rows.hold_out(by_columns=False)
        held_out = Mixture({name: own for name, (_, own) in splits.items()}, rows.weights)
    else:
        # Rows that this command has dropped still count in the split, so that every command holds out the same prompts.
        all_hashes: Sequence[int] = ()
        if (+rows.reading.dropped).keys() - {"empty"}:
            with suppress(UsageError):  # a dropped row may hold no prompt
                all_hashes = hashes(read(source, setting=name, is_quiet=True))
        training, held_out = hold_out(rows, left_out=all_hashes)
        if isinstance(config, SftConfig):  # equal preferences are kept, since each is another person's vote
            held_out = unique_rows(held_out)
    stored.refuse_if_misread(list(data.values()), lambda: _data_fingerprints(training, held_out))
    return Data(data, training, held_out, stored)


def _data_fingerprints(training: Prompts, held_out: Prompts) -> dict[str, str]:
    return {ROWS: training.digest(), HELD_OUT_ROWS: held_out.digest()}
