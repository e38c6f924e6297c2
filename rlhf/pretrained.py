"""Every read of a Hugging Face checkpoint: no pickle, no remote code unless asked for, and errors that help."""

import copy
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rlhf.errors import UsageError, brief

NEW_WEIGHTS = "rlhf_new_weights"


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' bars and load reports. We check what they report, and say it in one message."""
    log = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def import_bitsandbytes() -> None:
    """Before peft does. On a CPU with bf16, that import downloads and runs a kernel, which training never uses."""
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would ask for that kernel
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), ModuleType("kernels")
    try:
        with suppress(ImportError):
            import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def load(auto_class: Any, name: str, role: str, trust_remote_code: bool, **options: Any) -> Any:
    """`auto_class.from_pretrained(name)`. `role` says in an error what was wanted, such as 'reward model'."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"Cannot load the {role} '{name}': there is no such folder. Check the path.")
    try:
        with quiet():
            return auto_class.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if (Path(name) / "model").is_dir():
            fix = f"If this is a run folder, its model is in '{Path(name) / 'model'}'."
        elif isinstance(error, SafetensorError):
            fix = "Its weights file is damaged: download or save it again."
        elif "trust_remote_code" in str(error):
            fix = "It needs its own code: if you trust that code, set trust_remote_code."
        else:
            fix = "Give a hub name that you can reach (owner/name) or a save_pretrained folder, in safetensors."
        raise UsageError(f"Cannot load the {role} '{name}' ({brief(error)}). {fix}") from error


def load_weights(
    auto_class: Any, name: str, role: str, trust_remote_code: bool, new_head: bool = False, **options: Any
) -> Any:
    """A model with every weight from the checkpoint: transformers fills missing ones with random numbers.

    With `new_head`, it has one output. What the checkpoint lacks for that is zero, and is listed in `NEW_WEIGHTS`.
    """
    options |= {"num_labels": 1, "ignore_mismatched_sizes": True} if new_head else {}
    model, report = load(
        auto_class, name, role, trust_remote_code, use_safetensors=True, output_loading_info=True, **options
    )
    absent = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    new = [key for key in absent if new_head and is_in_head(model, key)]
    for key in new:
        model.get_parameter(key).data.zero_()
    vars(model).update({NEW_WEIGHTS: new} if new_head else {})
    if missing := [key for key in absent if key not in new]:
        raise UsageError(
            f"'{name}' cannot be the {role}: it has no trained weights for {', '.join(missing[:3])}, which would be "
            f"random. Give a checkpoint that was trained as a {type(model).__name__}."
        )
    return model.eval()


def is_in_head(model: Any, weight_name: str) -> bool:
    return not weight_name.startswith(f"{model.base_model_prefix}.") or ".pooler." in weight_name


def map_weights(
    auto_class: Any, name: str, role: str, trust_remote_code: bool, new_head: bool = False, *, dtype: torch.dtype
) -> Any:
    """A model for `dtype`, whose weights the caller has yet to convert to it.

    Left in the checkpoint's dtype, they are views of its files, which all the processes of a machine share.
    """
    model = load_weights(auto_class, name, role, trust_remote_code, new_head, dtype="auto")
    if model.dtype != dtype:  # a buffer that is computed, such as Gemma's embedding scale, has been rounded
        stored = model.state_dict().keys()
        for key, buffer in skeleton(auto_class, model.config, trust_remote_code, dtype).named_buffers():
            if key not in stored:
                model.get_buffer(key).data = buffer
    return model


def skeleton(auto_class: Any, config: Any, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """The model with real buffers, and weights that have a shape but take no memory."""

    def emptied(_: nn.Module, __: str, weight: Any) -> Any:
        return None if weight is None or weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with quiet(), register_module_parameter_registration_hook(emptied), torch.random.fork_rng(devices=[]):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, dtype=dtype)


def load_tokenizer(name: str, role: str, trust_remote_code: bool) -> Any:
    tokenizer = load(transformers.AutoTokenizer, name, f"tokenizer of the {role}", trust_remote_code)
    # Given a folder without tokenizer files, transformers builds a tokenizer that knows no text.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"The {role} '{name}' has no tokenizer files. Save its tokenizer into the same folder.")
    return tokenizer


def context_length(model_config: Any) -> int | None:
    """The most tokens that a model has positions for, if it has such a limit."""
    length = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def leading_special_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text: usually a BOS, or nothing."""
    marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return marked[: marked.index(bare[0])] if bare else []
