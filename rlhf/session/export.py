"""Turns a checkpoint into a folder that stock transformers or peft can load."""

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
from rlhf.models.trainable_weights import load_trained_weight, set_trainable_weights
from rlhf.rewards import trainable_model
from rlhf.session import checkpoint_format
from rlhf.session.best_checkpoint import CheckpointScores
from rlhf.session.fingerprints import tokenizer_digest
from rlhf.session.model_folder import write_model
from rlhf.session.resume import newest_intact
from rlhf.session.run_folder import RunFolder
from rlhf.storage import disk
from rlhf.storage.migrations import State
from rlhf.storage.positions import Position, is_checkpoint, list_checkpoints
from rlhf.storage.run_files import CHAT_TEMPLATE, command_of, records
from rlhf.storage.run_settings import is_run_folder

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def write_checkpoint_model(path: Path, output: Path, which: str | None, merge: bool, overrides: dict[str, Any]) -> Path:
    """`path` is a run folder or one of its checkpoints. Returns the checkpoint. A model at `output` is replaced."""
    folder, checkpoint = find_checkpoint(path, which)
    state = checkpoint_format.load(checkpoint)
    if "model" in overrides and Path(overrides["model"]).is_dir():  # a folder has no revisions
        overrides = {"revision": None} | overrides
    stored = folder.stored_settings()
    overrides = {"trust_remote_code": False} | overrides  # the run's own settings may be a stranger's
    weights = state["optimizer"]["weights"]
    fingerprint = state["fingerprints"]["weights"]
    if command_of(stored) == "train-reward":
        config = RewardConfig(**merged(stored, {"report_to": [], "callbacks": [], "reducers": {}}, overrides))
        _check_chat_template(trainable_model.reward_source(config, has_begun=True), state, folder)
        write = partial(trainable_model.save, config, weights, fingerprint, state["task"])
        connectors = "{}"
    else:
        settings, seed = _policy_settings(dotted(stored) | overrides, folder)
        source = ModelSource(settings, has_begun=True)
        _check_chat_template(source, state, folder)
        model = source.load(torch.float32, CPU)
        if model_utils.fingerprint(model) != fingerprint:
            raise UsageError(
                f"'{settings.model}' is not the model that this run started from. Give that one with --model."
            )
        set_trainable_weights(model, settings, seed)
        for name, weight in model_utils.unwrapped(model).named_parameters("actor.model"):
            if weight.requires_grad:
                load_trained_weight(weight, name, weights)

        def save(model: Any, into: Path) -> None:
            saving.save(model, source, saving.gather_weights(model), state["stop_ids"], into)

        if merge and not model_utils.has_adapter(model):
            log.warning("This run trained no adapter, so there is nothing to merge.")
        elif merge:
            with TemporaryDirectory() as adapter, disk.writing(Path(adapter)):
                save(model, Path(adapter))
                del model  # so that only one copy of the base is in memory
                model = _merge_adapter(source, adapter)
        write = partial(save, model)
        connectors = state["hooks"]["connectors"][0]
    write_model(output.resolve(), folder.path, Position.of(checkpoint).iteration, connectors, write)
    return checkpoint


def refuse_to_overwrite(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UsageError(f"'{output}' already exists. Choose a new or empty folder.")


def run_folder_of(path: Path) -> tuple[RunFolder, bool]:
    """The run folder that `path` would be, or be a checkpoint of, and whether it is a checkpoint."""
    resolved = path.resolve()
    is_one = is_checkpoint(resolved) and resolved.exists()
    return RunFolder(resolved.parents[1] if is_one else path, {}, {}), is_one


def find_checkpoint(path: Path, which: str | None) -> tuple[RunFolder, Path]:
    folder, is_one = run_folder_of(path)
    checkpoints = list_checkpoints(folder.checkpoints)
    if not checkpoints and is_run_folder(folder.path) and folder.model.is_dir():
        raise UsageError(f"'{path}' has no checkpoint. Its final model is in {folder.model}: use or copy that.")
    if not is_run_folder(folder.path) or not checkpoints:
        raise UsageError(
            f"'{path}' is neither a run folder with a checkpoint, nor a checkpoint in one. Check the path."
        )
    advice = f"Restore a copy, or export another. The run has {', '.join(each.name for each in checkpoints)}."
    if is_one:
        if which:
            raise UsageError(f"'{path}' is a checkpoint already. Leave out --checkpoint, or give the run folder.")
        checkpoints = [path]
    elif which == "best":
        best = _checkpoint_scores(folder, newest_intact(checkpoints, advice)).best(checkpoints)
        if not best:
            raise UsageError(f"No checkpoint of '{path}' was evaluated, so none is the best. Use --checkpoint last.")
        checkpoints = [best]
    elif which not in (None, "last"):
        # A checkpoint from the middle of an update has no number of its own.
        numbered = {str(Position.of(each).iteration): each for each in checkpoints if Position.of(each).steps is None}
        if which not in numbered:
            choices = ", ".join(["last", "best", *numbered])
            raise UsageError(f"'{path}' has no checkpoint '{which}'. Choose from {choices}.")
        checkpoints = [numbered[which]]
    return folder, newest_intact(checkpoints, advice)


def _checkpoint_scores(folder: RunFolder, newest: Path) -> CheckpointScores:
    state = checkpoint_format.load(newest)
    scores = CheckpointScores()
    scores.load_state_dict(state["scores"])
    if scores.lost:
        raise UsageError(
            f"Iteration {scores.lost[0]} of '{folder.path}' may be the best, but its line of metrics.jsonl was lost. "
            "Give --checkpoint an iteration. `rlhf evaluate RUN --checkpoint N` measures each."
        )
    # An evaluation that was running when the checkpoint was saved may have been logged since.
    if pending := state.get("evaluation", {}).get("pending"):
        for line in records(folder.path / "metrics.jsonl"):
            if line and line["iteration"] == pending and "eval/reward/mean" in line:
                scores.record(pending, held_out_reward(line))
    return scores


def _check_chat_template(source: ModelSource, state: State, folder: RunFolder) -> None:
    """`chat_template` may name a file or a model, which may have changed since the run."""
    if source.settings.chat_template is None:
        return
    digests = {tokenizer_digest(source.tokenizer, state["fingerprinted_stop_ids"], chat) for chat in (True, False)}
    if digests.isdisjoint(state["fingerprints"].values()):
        raise UsageError(
            "The chat template or the tokenizer is not the one that this run was trained with. "
            f"Restore the tokenizer, or put a copy of the template at {folder.path / CHAT_TEMPLATE}."
        )


def _policy_settings(stored: dict[str, Any], folder: RunFolder) -> tuple[PolicySettings, int]:
    """Returns the seed too."""
    for name in ("model", "tokenizer"):
        if str(stored.get(name)).startswith("<"):
            raise UsageError(f"The run's {name} was an object in memory. Give its name or folder with --{name}.")
    known = dict(PolicySettings.leaves())
    try:
        return PolicySettings(**merged({name: stored[name] for name in stored if name in known})), stored["seed"]
    except (ValueError, KeyError):
        raise UsageError(f"{folder.config} is not a run's settings file. Restore it.") from None


def _merge_adapter(source: ModelSource, adapter: str) -> Any:
    """The merge is in fp32, since a half-precision sum would round most of the training away.

    A quantised base is merged with the values that it had in training, not with those that it was rounded from.
    """
    base = quantisation.dequantised(source.load_base(torch.float32, CPU))
    base.generation_config = source.generation_config or base.generation_config
    was_tied = base.get_output_embeddings().weight is base.get_input_embeddings().weight
    adapted = cast(SavedAdapter, SavedAdapter.find(adapter)).apply_to(base)
    _unshare_weights(base)
    with warnings.catch_warnings(action="ignore"):  # peft warns of tied weights, because the config still says so
        model = adapted.merge_and_unload()
    if was_tied:
        embedding = model.get_input_embeddings().weight
        head = model.get_output_embeddings()
        stays_tied = torch.equal(head.weight, embedding)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = stays_tied
        if stays_tied:
            head.weight = embedding
    return model


def _unshare_weights(model: nn.Module) -> None:
    """Where two layers share a weight, as a tied head or replicated blocks do, merging into one would change both."""
    seen: set[int] = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            seen.add(weight.data_ptr())
