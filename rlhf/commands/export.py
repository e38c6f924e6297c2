"""`rlhf export`: a checkpoint → a folder for stock transformers or peft."""

import logging
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from torch import nn

from rlhf.config.model import PolicySettings
from rlhf.config.supervised import RewardConfig
from rlhf.config.tree import dotted, merged
from rlhf.errors import UsageError
from rlhf.metrics.selection import held_out_reward
from rlhf.models import model_utils, quantisation, saving
from rlhf.models.loading import ModelSource
from rlhf.models.saved_adapter import SavedAdapter
from rlhf.models.trainable_weights import set_trainable_weights
from rlhf.optim.optimizer import load_trained_weight
from rlhf.session.best_checkpoint import CheckpointScores
from rlhf.session.fingerprints import tokenizer_digest
from rlhf.session.model_folder import write_model
from rlhf.session.resume import newest_intact
from rlhf.session.run_folder import RunFolder
from rlhf.storage import checkpoint_format, disk
from rlhf.storage.checkpoint_format import Position
from rlhf.storage.migrations import State
from rlhf.storage.run_files import CHAT_TEMPLATE, command_of, records
from rlhf.storage.run_settings import is_run_folder
from rlhf.supervised import reward_model

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
IN_CHECKPOINT = "actor.model."


def export(path: Path, output: Path, which: str | None, merge: bool, overrides: dict[str, Any]) -> Path:
    """`path` is a run folder or one of its checkpoints. Returns the checkpoint that was exported."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UsageError(f"'{output}' already exists. Choose a new or empty folder.")
    folder, checkpoint = _find(path, which)
    state, iteration = checkpoint_format.load(checkpoint), Position.of(checkpoint).iteration
    if "model" in overrides and Path(overrides["model"]).is_dir():  # a folder has no revisions
        overrides = {"revision": None} | overrides
    if command_of(stored := folder.stored_settings()) == "train-reward":
        config = RewardConfig(**merged(stored, {"trust_remote_code": False, "report_to": []}, overrides))
        if config.chat_template is not None:
            _refuse_another_template(reward_model.reward_source(config, has_begun=True), state, folder)
        kept = state["optimizer"]["weights"], state["fingerprints"]["weights"], state["task"]["outside"]
        write = partial(reward_model.save, config, *kept)
        write_model(output.resolve(), folder.path, iteration, "{}", write)
        return checkpoint
    settings, seed = _policy_settings(folder, overrides)
    source = ModelSource(settings, has_begun=True)
    if settings.chat_template is not None:
        _refuse_another_template(source, state, folder)
    model = source.load(torch.float32, CPU)
    if model_utils.fingerprint(model) != state["fingerprints"]["weights"]:
        raise UsageError(f"'{settings.model}' is not the model that this run started from. Give that one with --model.")
    set_trainable_weights(model, settings, seed)
    for name, weight in model_utils.unwrapped(model).named_parameters():
        if weight.requires_grad:
            load_trained_weight(weight, IN_CHECKPOINT + name, state["optimizer"]["weights"])

    def save(model: Any, into: Path) -> None:
        saving.save(model, source, saving.gather_weights(model), state["stop_ids"], into)

    if merge and not model_utils.has_adapter(model):
        log.warning("This run trained no adapter, so there is nothing to merge.")
    elif merge:
        with TemporaryDirectory() as adapter, disk.writing(Path(adapter)):
            save(model, Path(adapter))
            del model
            model = _merged(source, adapter)
    connectors = state["hooks"]["connectors"][0]
    write_model(output.resolve(), folder.path, iteration, connectors, partial(save, model))
    return checkpoint


def _find(path: Path, which: str | None) -> tuple[RunFolder, Path]:
    named = path.resolve() in checkpoint_format.saved(path.resolve().parent)
    folder = RunFolder(path.resolve().parent.parent if named else path, {}, {})
    found = checkpoint_format.saved(folder.checkpoints)
    if not is_run_folder(folder.path) or not found:
        raise UsageError(
            f"'{path}' is neither a run folder with a checkpoint, nor a checkpoint in one. Check the path."
        )
    otherwise = f"Restore a copy, or export another. The run has {', '.join(each.name for each in found)}."
    if named and which:
        raise UsageError(f"'{path}' is a checkpoint already. Leave out --checkpoint, or give the run folder.")
    if named:
        return folder, newest_intact([path], otherwise)
    if which in (None, "last"):
        return folder, newest_intact(found, otherwise)
    if which == "best":
        if best := _merits(folder, newest_intact(found, otherwise)).best(found):
            return folder, newest_intact([best], otherwise)
        raise UsageError(f"No checkpoint of '{path}' was evaluated, so none is the best. Use --checkpoint last.")
    whole = {str(Position.of(each).iteration): each for each in found if Position.of(each).steps is None}
    if which not in whole:
        raise UsageError(f"'{path}' has no checkpoint '{which}'. Choose from {', '.join(['last', 'best', *whole])}.")
    return folder, newest_intact([whole[which]], otherwise)


def _merits(folder: RunFolder, newest: Path) -> CheckpointScores:
    state = checkpoint_format.load(newest)
    merits = CheckpointScores()
    merits.load_state_dict(state["scores"])
    if merits.lost:
        raise UsageError(
            f"Iteration {merits.lost[0]} of '{folder.path}' may be the best, but its line of metrics.jsonl was lost. "
            "Give --checkpoint an iteration. `rlhf evaluate RUN --checkpoint N` measures each."
        )
    if "evaluation" in state and (pending := state["evaluation"]["pending"]):  # its result may have come in since
        for line in records(folder.path / "metrics.jsonl"):
            if line and line["iteration"] == pending and "eval/reward/mean" in line:
                merits.note(pending, held_out_reward(line))
    return merits


def _refuse_another_template(source: ModelSource, state: State, folder: RunFolder) -> None:
    """The setting may name a file or a model, which may have changed since."""
    stop_ids: Any = state["fingerprinted_stop_ids"]
    digests = {tokenizer_digest(source.tokenizer, stop_ids, chat) for chat in (True, False)}
    if digests.isdisjoint(state["fingerprints"].values()):
        raise UsageError(
            "The chat template or the tokenizer is not the one that this run was trained with. "
            f"Restore the tokenizer, or put a copy of the template at {folder.path / CHAT_TEMPLATE}."
        )


def _policy_settings(folder: RunFolder, overrides: dict[str, Any]) -> tuple[PolicySettings, int]:
    stored = dotted(folder.stored_settings()) | {"trust_remote_code": False} | overrides
    for name in ("model", "tokenizer"):
        if str(stored.get(name)).startswith("<"):
            raise UsageError(f"The run's {name} was an object in memory. Give its name or folder with --{name}.")
    known = dict(PolicySettings.leaves())
    try:
        return PolicySettings(**merged({name: stored[name] for name in stored if name in known})), stored["seed"]
    except (ValueError, KeyError):
        raise UsageError(f"{folder.config} is not a run's settings file. Restore it.") from None


def _merged(source: ModelSource, adapter: str) -> Any:
    """In fp32, since a half-precision sum would round most of the training away.

    A quantised base is merged with the values that it had in training, not with those that it was rounded from.
    """
    base = quantisation.dequantised(source.load_base(torch.float32, CPU))
    base.generation_config = source.generation_config or base.generation_config
    was_tied = base.get_output_embeddings().weight is base.get_input_embeddings().weight
    adapted = cast(SavedAdapter, SavedAdapter.find(adapter)).apply_to(base)
    _unshare_weights(base)
    with warnings.catch_warnings(action="ignore"):  # peft warns of tied weights, by the config
        model = adapted.merge_and_unload()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    stays_tied = was_tied and torch.equal(head.weight, embedding.weight)
    if stays_tied:
        head.weight = embedding.weight
    for config in (model.config, model.config.get_text_config()) if was_tied else ():
        config.tie_word_embeddings = stays_tied
    return model


def _unshare_weights(model: nn.Module) -> None:
    """Where two layers share a weight, as a tied head or replicated blocks do, merging into one would change both."""
    seen: set[int] = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            seen.add(weight.data_ptr())
