"""Settings → the parts of a supervised run."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rlhf.config.supervised import RewardConfig, SftConfig, SupervisedConfig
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
from rlhf.session.launch import launch_settings, require_same_on_all_ranks
from rlhf.session.resume import checkpoint_to_resume
from rlhf.session.session import SessionSetup
from rlhf.session.stored_data import StoredData
from rlhf.session.stored_settings import run_folder
from rlhf.supervised.preferences import Preferences
from rlhf.supervised.sft import Sft
from rlhf.supervised.task import Task

HELD_OUT_ROWS = "held-out rows"  # the name of their fingerprint


class SupervisedSetup(NamedTuple):
    task: Task  # its `config` has every default resolved
    examples: list[Any]
    held_out: list[Any]
    overlap: int  # held-out rows whose prompt is also trained on
    session_setup: SessionSetup


def set_up(config: SupervisedConfig, runtime: Runtime) -> SupervisedSetup:
    """Collective."""
    show_notices(runtime.is_main, config.progress)
    data, training, held_out, stored = read_data(config)
    has_one_prompt = len(data) == 1 and training is data[config.data_setting]  # `hold_out` has said so
    overlap = warn_of_overlap(training, {"": held_out}, config.evaluation.every != 0 and not has_one_prompt)
    trackers = [tracker(entry) for entry in config.report_to]
    callbacks = make_all(config.callbacks, Callback)
    reducer_table = reducers.table(config.reducers)
    config = config.model_copy(update=launch_settings(config, runtime))
    assert isinstance(config, RewardConfig | SftConfig)
    task = Preferences(config, runtime) if isinstance(config, RewardConfig) else Sft(config, runtime)
    fingerprints = _fingerprints(training, held_out)
    fingerprints["tokens or chat template"] = tokenizer_digest(task.tokenizer, task.fingerprinted_stop_ids, True)

    with stored.explaining_misrenderings():
        if isinstance(task, Sft):
            stored.refuse_if_misrendered(task.encoder, [training, held_out], Labels(config.answer_column).answer)
        examples, held_out_examples = task.prepare(training, held_out)
    rate = config.learning_rate or task.default_learning_rate()
    task.config = task.config.model_copy(update={"learning_rate": rate})
    folder = run_folder(task.config, data, {"": held_out}, task.tokenizer)
    fingerprints["weights"] = task.fingerprint
    require_same_on_all_ranks(dotted(folder.settings) | fingerprints, runtime)
    checkpoint = runtime.on_main(lambda: checkpoint_to_resume(folder, config))
    session_setup = SessionSetup(
        task.config,
        math.ceil(round(config.epochs * len(examples) / min(config.batch_size, len(examples)), 6)),
        folder,
        checkpoint,
        RunIdentity(fingerprints, {}, list(task.stop_ids), list(task.fingerprinted_stop_ids)),
        trackers,
        CallbackSetup(callbacks, reducer_table, task.config, task.model, task.tokenizer, runtime.rank),
    )
    return SupervisedSetup(task, examples, held_out_examples, overlap, session_setup)


def read_data(config: SupervisedConfig) -> tuple[dict[str, Prompts], Prompts, Prompts, StoredData]:
    """What each data setting gives, the rows to train on, the held-out ones, and what a stored run says of them."""
    labels = Labels(config.answer_column, getattr(config, "label_column", None))
    split = labels.preference if isinstance(config, RewardConfig) else labels.demonstration
    options = ReadOptions(config.encoding)
    name, eval_name = config.data_setting, f"eval_{config.data_setting}"
    source, eval_source = getattr(config, name), getattr(config, eval_name)
    stored = StoredData(config.output, (source, eval_source), config.prompt_column, options, labels)
    with stored.explaining_refusals():
        data = {name: read_prompts(source, config.prompt_column, name, False, split, options)}
        if eval_source is not None:
            data[eval_name] = read_prompts(eval_source, config.prompt_column, eval_name, True, split, options)
    if eval_source is not None:
        training, held_out = data.values()
    elif seeded := stored.seeded_split(data[name], HELD_OUT_ROWS, config.seed, by_columns=False):
        training, held_out = seeded
    else:
        training, held_out = hold_out(data[name], left_out=_every_prompt(data[name], source, config, options))
        if isinstance(config, SftConfig):  # equal votes are so many people's
            held_out = unique_rows(held_out)
    stored.refuse_if_misread(list(data.values()), lambda: _fingerprints(training, held_out))
    return data, training, held_out, stored


def _every_prompt(rows: Prompts, source: Any, config: SupervisedConfig, options: ReadOptions) -> Sequence[int]:
    """The hashes of the source's prompts, if this command has dropped some: they take their places in the split."""
    if (+rows.reading.dropped).keys() - {"empty"}:
        with suppress(UsageError):  # a row that was dropped may hold no prompt
            return hashes(read_prompts(source, config.prompt_column, options=options, is_quiet=True))
    return ()


def _fingerprints(training: Prompts, held_out: Prompts) -> dict[str, str]:
    return {"rows": training.digest(), HELD_OUT_ROWS: held_out.digest()}
