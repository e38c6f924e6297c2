"""Sets up a supervised run: reads and splits the data, loads the model, and finds the checkpoint to resume."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rlhf.config.supervised import SftConfig, SupervisedConfig
from rlhf.config.tree import dotted
from rlhf.data.held_out import hashes, hold_out, unique_rows
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts
from rlhf.errors import UsageError
from rlhf.evaluation.held_out import warn_of_overlap
from rlhf.hooks import reducers
from rlhf.hooks.events import CallbackSetup
from rlhf.hooks.interfaces import Callback
from rlhf.hooks.loading import make_all
from rlhf.metrics.console import show_notices
from rlhf.runtime.processes import Runtime
from rlhf.runtime.trackers import tracker
from rlhf.session.fingerprints import RunIdentity, tokenizer_digest
from rlhf.session.launch import hardware_as_given, launch_settings, require_same_on_all_ranks
from rlhf.session.resume import checkpoint_to_resume
from rlhf.session.session import SessionSetup
from rlhf.session.stored_data import StoredData
from rlhf.session.stored_settings import run_folder
from rlhf.supervised.dpo import Dpo
from rlhf.supervised.kto import Kto
from rlhf.supervised.preferences import Preferences
from rlhf.supervised.sft import Sft
from rlhf.supervised.task import Task

TASKS: dict[str, Callable[[Any, Runtime], Task]] = {"sft": Sft, "dpo": Dpo, "kto": Kto, "train-reward": Preferences}
HELD_OUT_ROWS = "held-out rows"  # the name of their fingerprint


class SupervisedSetup(NamedTuple):
    task: Task  # its `config` has every default resolved
    examples: list[Any]
    held_out: list[Any]
    overlap: int  # held-out rows whose prompt is also trained on
    session_setup: SessionSetup


def set_up(config: SupervisedConfig, runtime: Runtime) -> SupervisedSetup:
    """Collective: load all that a run needs. Nothing is written yet."""
    show_notices(runtime.is_main, config.progress)
    data, training, held_out, stored = read_data(config)
    has_one_prompt = len(data) == 1 and training is data[config.data_setting]  # `hold_out` has warned of that
    overlap = warn_of_overlap(training, {"": held_out}, config.evaluation.every != 0 and not has_one_prompt)
    trackers = [tracker(entry) for entry in config.report_to]
    callbacks = make_all(config.callbacks, Callback)
    reducer_table = reducers.table(config.reducers)
    asked_for = hardware_as_given(config)
    config = config.model_copy(update=launch_settings(config, runtime))
    task = TASKS[config.command](config, runtime)
    fingerprints = _data_fingerprints(training, held_out)
    fingerprints["tokens or chat template"] = tokenizer_digest(task.tokenizer, task.fingerprinted_stop_ids, True)

    with stored.explaining_misrenderings():
        if isinstance(task, Sft):
            stored.refuse_if_misrendered(task.encoder, [training, held_out], task.answer_column)
        examples, held_out_examples = task.prepare(training, held_out)
    learning_rate = config.learning_rate or task.default_learning_rate()
    config = task.config = task.config.model_copy(update={"learning_rate": learning_rate})
    folder = run_folder(config.model_copy(update=asked_for), data, {"": held_out}, task.tokenizer)
    fingerprints["weights"] = task.fingerprint
    require_same_on_all_ranks(dotted(folder.settings) | fingerprints, runtime)
    steps = config.epochs * len(examples) / min(config.batch_size, len(examples))
    session_setup = SessionSetup(
        config,
        math.ceil(round(steps, 6)),  # a floating-point error must not add a step
        folder,
        runtime.on_main(lambda: checkpoint_to_resume(folder, config)),
        RunIdentity(fingerprints, {}, list(task.stop_ids), list(task.fingerprinted_stop_ids)),
        trackers,
        CallbackSetup(callbacks, reducer_table, config, task.model, task.tokenizer, runtime.rank),
    )
    return SupervisedSetup(task, examples, held_out_examples, overlap, session_setup)


def read_data(
    config: SupervisedConfig, is_quiet: bool = False
) -> tuple[dict[str, Prompts], Prompts, Prompts, StoredData]:
    """The rows by data setting, the training rows, the held-out rows, and what a resumed run has stored of them."""
    labels = Labels(config.answer_column, getattr(config, "label_column", None))
    split = labels.demonstration if isinstance(config, SftConfig) else labels.preference
    options = ReadOptions(config.encoding)
    read = partial(read_prompts, column=config.prompt_column, options=options, is_quiet=is_quiet)
    name = config.data_setting
    eval_name = f"eval_{name}"
    source = getattr(config, name)
    eval_source = getattr(config, eval_name)
    stored = StoredData(config.output, (source, eval_source), config.prompt_column, options, labels)
    with stored.explaining_refusals():
        rows = read(source, setting=name, split=split)
        data = {name: rows}
        if eval_source is not None:
            data[eval_name] = read(eval_source, setting=eval_name, held_out=True, split=split)
    if eval_source is not None:
        training, held_out = data.values()
    elif seeded := stored.seeded_split(rows, HELD_OUT_ROWS, config.seed, by_columns=False):
        training, held_out = seeded
    else:
        # Rows that this command has dropped still count in the split, so that every command holds out the same prompts.
        all_hashes: Sequence[int] = ()
        if (+rows.reading.dropped).keys() - {"empty"}:
            with suppress(UsageError):  # a dropped row may hold no prompt
                all_hashes = hashes(read(source, is_quiet=True))
        training, held_out = hold_out(rows, left_out=all_hashes)
        if isinstance(config, SftConfig):  # equal preferences are kept, since each is another person's vote
            held_out = unique_rows(held_out)
    stored.refuse_if_misread(list(data.values()), lambda: _data_fingerprints(training, held_out))
    return data, training, held_out, stored


def _data_fingerprints(training: Prompts, held_out: Prompts) -> dict[str, str]:
    return {"rows": training.digest(), HELD_OUT_ROWS: held_out.digest()}
