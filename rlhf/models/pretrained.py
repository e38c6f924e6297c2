"""Every read of a Hugging Face checkpoint: no pickle, no remote code unless asked for, and errors that help."""

import copy
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.quantizers import AutoQuantizationConfig

from rlhf.errors import UsageError, brief

NEW_WEIGHTS = "rlhf_new_weights"
NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
# Their kernels have no backward pass, and run only on some GPUs. So the scales are multiplied in as the weights load.
DEQUANTISED_ON_LOAD = ("fp8", "mxfp4")
# What a checkpoint may hold besides, without any effect on the outputs for a text.
HARMLESS_WEIGHTS = re.compile(
    r"""(^|\.)(
        \w*(vision|visual|image|video|audio|vqmodel|multi_?modal|mm_projector)\w*  # other modalities
        | mtp\w* | nextn\w*  # layers that draft further tokens
        | pooler | embeddings_project | mask_predictions  # left from an encoder's pretraining
        | inv_freq | (cos|sin)_cached | position_ids | token_type_ids | masked_bias | causal_mask  # old buffers
        | (attn|attention)\.bias | embed_positions\.weights | _float_tensor | _weight | version
    )(\.|$)""",
    re.VERBOSE,
)
HEAD_NAMES = re.compile(r"head|score|cls|classifier|predictions|qa_outputs|^vocab_|^embed_out$")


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


@contextmanager
def _without_conversion() -> Iterator[None]:
    """Where a hub model has no safetensors, transformers would have a service open a pull request that adds them."""
    before = os.environ.get(NO_CONVERSION)
    os.environ[NO_CONVERSION] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(NO_CONVERSION, None)
        else:
            os.environ[NO_CONVERSION] = before


def load(auto_class: Any, name: str, role: str, trust_remote_code: bool, **options: Any) -> Any:
    """`auto_class.from_pretrained(name)`. `role` says in an error what was wanted, such as 'reward model'."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"Cannot load the {role} '{name}': there is no such folder. Check the path.")
    try:
        with quiet(), _without_conversion():
            return auto_class.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if (Path(name) / "model").is_dir():
            fix = f"If this is a run folder, its model is in '{Path(name) / 'model'}'."
        elif isinstance(error, SafetensorError):
            fix = "Its weights file is damaged: download or save it again."
        elif "trust_remote_code" in str(error):
            fix = "It needs its own code: if you trust that code, set trust_remote_code."
        elif isinstance(error, ImportError):
            fix = "Install the package that it needs."
        else:
            fix = "Give a hub name that you can reach (owner/name) or a save_pretrained folder, in safetensors."
        at = f" at revision '{options['revision']}'" if options.get("revision") else ""
        raise UsageError(f"Cannot load the {role} '{name}'{at} ({brief(error)}). {fix}") from error


def load_weights(
    auto_class: Any,
    name: str,
    role: str,
    trust_remote_code: bool,
    new_head: bool = False,
    *,
    revision: str | None = None,
    allow_unused: bool = False,
    **options: Any,
) -> Any:
    """A model that is the checkpoint: transformers fills missing weights with random numbers, and drops unknown ones.

    With `new_head`, it has one output. What the checkpoint lacks for that is zero, and is listed in `NEW_WEIGHTS`.
    """
    config = load(transformers.AutoConfig, name, role, trust_remote_code, revision=revision)
    if "safetensors" not in (getattr(config, "transformers_weights", None) or "safetensors"):
        raise UsageError(f"The {role} '{name}' names a pickle as its weights. Give a checkpoint in safetensors.")
    if (quantisation := quantisation_of(config)).get("quant_method") in DEQUANTISED_ON_LOAD:
        options["quantization_config"] = AutoQuantizationConfig.from_dict(quantisation | {"dequantize": True})
    options |= {"num_labels": 1} if new_head else {}
    options |= {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = load(auto_class, name, role, trust_remote_code, revision=revision, **options)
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
    if not allow_unused and (unused := _unused_weights(model, report["unexpected_keys"], new_head)):
        raise UsageError(
            f"'{name}' cannot be the {role}: a {type(model).__name__} would leave its weights {', '.join(unused[:3])} "
            "unused, and so be another model. Mend its config.json, or set trust_remote_code if it has its own code. "
            "If they do not matter, load it with transformers and save it again without them."
        )
    refuse_float8(model, f"The {role} '{name}'")
    return model.eval()


def _unused_weights(model: Any, unexpected: Iterable[str], new_head: bool) -> list[str]:
    """Of the weights that the model has no place for, those that the checkpoint's outputs may depend on."""
    config = model.config.get_text_config()
    in_trunk = {model.base_model_prefix, *dict(model.base_model.named_children())}
    own_heads = dict(model.named_children()).keys() - in_trunk
    # DeepSeek and GLM store the layers that draft further tokens as blocks past the last.
    depth = getattr(config, "num_hidden_layers", 0)
    drafts = [f".layers.{depth + index}." for index in range(getattr(config, "num_nextn_predict_layers", None) or 0)]

    def matters(key: str) -> bool:
        part = key.removeprefix("language_model.").partition(".")[0]
        is_other_head = part not in in_trunk and (new_head or (part not in own_heads and HEAD_NAMES.search(part)))
        return not (is_other_head or HARMLESS_WEIGHTS.search(key) or any(draft in key for draft in drafts))

    return sorted(filter(matters, unexpected))


def quantisation_of(model_config: Any) -> dict[str, Any]:
    """How a checkpoint or loaded model is quantised. Empty if it is not."""
    for config in (model_config, model_config.get_text_config()):
        if found := getattr(config, "quantization_config", None):
            return found if isinstance(found, dict) else found.to_dict()
    return {}


def refuse_float8(model: nn.Module, subject: str) -> None:
    """Such weights mean nothing without their scales, and a cast to the dtype of the run would leave those out."""
    if any(weight.is_floating_point() and weight.element_size() == 1 for weight in model.parameters()):
        raise UsageError(
            f"{subject} keeps quantised weights in FP8, which have no backward pass. "
            "Give a checkpoint with quant_method 'fp8' by its name or folder, or one that is not quantised."
        )


def is_in_head(model: Any, weight_name: str) -> bool:
    return not weight_name.startswith(f"{model.base_model_prefix}.") or ".pooler." in weight_name


def map_weights(
    auto_class: Any,
    name: str,
    role: str,
    trust_remote_code: bool,
    new_head: bool = False,
    *,
    dtype: torch.dtype,
    **options: Any,
) -> Any:
    """A model for `dtype`, whose weights the caller has yet to convert to it.

    Left in the checkpoint's dtype, they are views of its files, which all the processes of a machine share.
    """
    model = load_weights(auto_class, name, role, trust_remote_code, new_head, dtype="auto", **options)
    if model.dtype != dtype:  # a buffer that is computed, such as Gemma's embedding scale, has been rounded
        stored = model.state_dict().keys()
        fresh = skeleton(auto_class, model.config, trust_remote_code, dtype, options.get("revision"))
        for key, buffer in fresh.named_buffers():
            if key not in stored:
                model.get_buffer(key).data = buffer
    return model


def skeleton(
    auto_class: Any, config: Any, trust_remote_code: bool, dtype: torch.dtype, revision: str | None = None
) -> Any:
    """The model with real buffers, and weights that have a shape but take no memory."""

    def emptied(_: nn.Module, __: str, weight: Any) -> Any:
        return None if weight is None or weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    # A model's own code is taken from its revision too, unless it is in another repository.
    code = (getattr(config, "auto_map", None) or {}).get(auto_class.__name__)
    options = {"code_revision": revision} if revision and trust_remote_code and code and "--" not in code else {}
    with quiet(), register_module_parameter_registration_hook(emptied), torch.random.fork_rng(devices=[]):
        return auto_class.from_config(config, trust_remote_code=trust_remote_code, dtype=dtype, **options)


def load_tokenizer(name: str, role: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    tokenizer = load(transformers.AutoTokenizer, name, f"tokenizer of the {role}", trust_remote_code, revision=revision)
    # Given a folder without tokenizer files, transformers builds a tokenizer that knows no text.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"The {role} '{name}' has no tokenizer files. Save its tokenizer into the same folder.")
    return tokenizer


def find_file(name: str, file: str, revision: str | None) -> Path | None:
    """An optional file of a folder or hub model."""
    try:
        found = transformers.utils.cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )
    except (OSError, ValueError):  # loading the model will say what is wrong with the name
        return None
    return Path(found) if found else None


def context_length(model_config: Any) -> int | None:
    """The most tokens that a model has positions for, if it has such a limit."""
    config = model_config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(length, int) or length <= 0:
        return None
    # YaRN is often switched on in a config whose `max_position_embeddings` stays the length without it.
    stretched = [
        int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", 0))
        for rope in _rope_schemes(config)
        if rope.get("rope_type") == "yarn"
    ]
    return max([length, *stretched])


def longrope_switch(model_config: Any) -> int | None:
    """Under LongRoPE, one row of more tokens than this changes the rotation of every position in its whole batch."""
    config = model_config.get_text_config()
    for rope in _rope_schemes(config):
        if rope.get("rope_type") == "longrope" or "long_factor" in rope:
            return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return None


def _rope_schemes(text_config: Any) -> list[dict[str, Any]]:
    """The model's one scheme of rotary positions, or one for each type of layer."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [scheme for scheme in rope.values() if isinstance(scheme, dict)] or [rope]


def refuse_unknown_tokens(ids: Iterable[int], tokenizer: Any, vocabulary_size: int, origin: str) -> None:
    """One that was added to the tokenizer alone would crash the model."""
    if (highest := max(ids, default=0)) >= vocabulary_size:
        raise UsageError(
            f"{origin}: the model has no embedding for the token {tokenizer.decode([highest])!r}. "
            "Give the model's own tokenizer, or resize its embeddings."
        )


def leading_special_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text: usually a BOS, or nothing."""
    marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return marked[: marked.index(bare[0])] if bare else []
