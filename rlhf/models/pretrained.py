"""Every read of a Hugging Face checkpoint is here. It loads no pickle, and no remote code unless that is allowed."""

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
from rlhf.models.patching import Patch, patched

NEW_WEIGHTS = "rlhf_new_weights"
# These formats' kernels have no backward pass, and run only on some GPUs. So their weights are dequantised on load.
DEQUANTISED_ON_LOAD = ("fp8", "mxfp4")
# Extra weights that a checkpoint may hold without any effect on its outputs for a text.
HARMLESS_WEIGHTS = re.compile(
    r"""(^|\.)(
        \w*(vision|visual|image|video|audio|vqmodel|multi_?modal|mm_projector)\w*  # other modalities
        | mtp\w* | nextn\w*  # multi-token prediction
        | pooler | embeddings_project | mask_predictions  # left from an encoder's pretraining
        | inv_freq | (cos|sin)_cached | position_ids | token_type_ids | masked_bias | causal_mask  # old buffers
        | (attn|attention)\.bias | embed_positions\.weights | _float_tensor | _weight | version
    )(\.|$)""",
    re.VERBOSE,
)
HEAD_NAMES = re.compile(r"head|score|cls|classifier|predictions|qa_outputs|^vocab_|^embed_out$")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' progress bars and load reports. We check what they report, and say it in one message."""
    log = transformers.logging
    verbosity = log.get_verbosity()
    bars = log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def import_bitsandbytes() -> None:
    """Import it before peft does, and without the kernel that it would download and run on a CPU with bf16.

    Training never uses that kernel.
    """
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would ask for that kernel
    with patched(Patch(sys.modules, "kernels", ModuleType("kernels"))), suppress(ImportError):
        import bitsandbytes  # noqa: F401


def load(auto_class: Any, name: str, role: str, trust_remote_code: bool, **options: Any) -> Any:
    """`auto_class.from_pretrained(name)`. `role` says in an error what was wanted, such as 'reward model'."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"Cannot load the {role} '{name}': there is no such folder. Check the path.")
    try:
        # Where a hub model has no safetensors, transformers would have a service open a pull request that adds them.
        with quiet(), patched(Patch(os.environ, "DISABLE_SAFETENSORS_CONVERSION", "1")):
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
    """Load a model, and refuse one that would differ from its checkpoint.

    transformers fills missing weights with random numbers, and drops unknown ones. With `new_head`, the model has one
    output. The head's weights that the checkpoint lacks are then zero, and are listed in its attribute `NEW_WEIGHTS`.
    """
    config = load(transformers.AutoConfig, name, role, trust_remote_code, revision=revision)
    if "safetensors" not in (getattr(config, "transformers_weights", None) or "safetensors"):
        raise UsageError(f"The {role} '{name}' names a pickle as its weights. Give a checkpoint in safetensors.")
    quantisation = quantisation_of(config)
    if quantisation.get("quant_method") in DEQUANTISED_ON_LOAD:
        options["quantization_config"] = AutoQuantizationConfig.from_dict(quantisation | {"dequantize": True})
    if new_head:
        options["num_labels"] = 1
    options |= {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = load(auto_class, name, role, trust_remote_code, revision=revision, **options)
    missing = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if new_head:
        new = vars(model)[NEW_WEIGHTS] = [key for key in missing if is_in_head(model, key)]
        for key in new:
            model.get_parameter(key).data.zero_()
            missing.remove(key)
    if missing:
        raise UsageError(
            f"'{name}' cannot be the {role}: it has no trained weights for {', '.join(missing[:3])}, which would be "
            f"random. Give a checkpoint that was trained as a {type(model).__name__}."
        )
    unused = [] if allow_unused else _unused_weights(model, report["unexpected_keys"], new_head)
    if unused:
        raise UsageError(
            f"'{name}' cannot be the {role}: a {type(model).__name__} would leave its weights {', '.join(unused[:3])} "
            "unused, and so be another model. Fix its config.json, or set trust_remote_code if it has its own code. "
            "If they do not matter, load it with transformers and save it again without them."
        )
    refuse_float8(model, f"The {role} '{name}'")
    return model.eval()


def _unused_weights(model: Any, unexpected: Iterable[str], new_head: bool) -> list[str]:
    """Those of the checkpoint's unexpected weights that its outputs may depend on."""
    config = model.config.get_text_config()
    in_backbone = {model.base_model_prefix, *dict(model.base_model.named_children())}
    heads = dict(model.named_children()).keys() - in_backbone
    # DeepSeek and GLM store their multi-token prediction layers as blocks past the last.
    depth = getattr(config, "num_hidden_layers", 0)
    drafts = [f".layers.{depth + index}." for index in range(getattr(config, "num_nextn_predict_layers", None) or 0)]

    def matters(key: str) -> bool:
        part = key.removeprefix("language_model.").partition(".")[0]
        is_other_head = part not in in_backbone and (new_head or (part not in heads and HEAD_NAMES.search(part)))
        return not (is_other_head or HARMLESS_WEIGHTS.search(key) or any(draft in key for draft in drafts))

    return sorted(filter(matters, unexpected))


def quantisation_of(model_config: Any) -> dict[str, Any]:
    """How a checkpoint or loaded model is quantised. Empty if it is not."""
    for config in (model_config, model_config.get_text_config()):
        if quantisation := getattr(config, "quantization_config", None):
            return quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    return {}


def refuse_float8(model: nn.Module, subject: str) -> None:
    """FP8 weights mean nothing without their scales, which a cast to the run's dtype would leave out."""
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
    """Memory-map a model that is to compute in `dtype`. The caller has yet to convert its weights.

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
    """Build the model on the meta device, so that its weights have shapes but take no memory. Its buffers are real."""

    def on_meta(_: nn.Module, __: str, weight: Any) -> Any:
        return None if weight is None or weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    # A model's own code is taken from its revision too, unless it is in another repository.
    code = (getattr(config, "auto_map", None) or {}).get(auto_class.__name__)
    options = {"code_revision": revision} if revision and trust_remote_code and code and "--" not in code else {}
    with quiet(), register_module_parameter_registration_hook(on_meta), torch.random.fork_rng(devices=[]):
        return auto_class.from_config(config, trust_remote_code=trust_remote_code, dtype=dtype, **options)


def load_tokenizer(name: str, role: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    tokenizer = load(transformers.AutoTokenizer, name, f"tokenizer of the {role}", trust_remote_code, revision=revision)
    # Given a folder without tokenizer files, transformers builds a tokenizer that knows no text.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"The {role} '{name}' has no tokenizer files. Save its tokenizer into the same folder.")
    return tokenizer


def find_file(name: str, file: str, revision: str | None) -> Path | None:
    """The path of an optional file in a folder or hub model, or None."""
    try:
        path = transformers.utils.cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )
    except (OSError, ValueError):  # loading the model will say what is wrong with the name
        return None
    return Path(path) if path else None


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
    """The length past which LongRoPE changes its scaling, or None. One longer row changes it for the whole batch."""
    config = model_config.get_text_config()
    for rope in _rope_schemes(config):
        if rope.get("rope_type") == "longrope" or "long_factor" in rope:
            return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return None


def _rope_schemes(text_config: Any) -> list[dict[str, Any]]:
    """The model's RoPE parameters: one set, or one for each type of layer."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [scheme for scheme in rope.values() if isinstance(scheme, dict)] or [rope]


def refuse_unknown_tokens(ids: Iterable[int], tokenizer: Any, vocabulary_size: int, origin: str) -> None:
    """A token that was added only to the tokenizer would crash the model."""
    if (highest := max(ids, default=0)) >= vocabulary_size:
        raise UsageError(
            f"{origin}: the model has no embedding for the token {tokenizer.decode([highest])!r}. "
            "Give the model's own tokenizer, or resize its embeddings."
        )


def leading_special_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text: usually a BOS, or nothing."""
    marked = tokenizer.encode("a")
    bare = tokenizer.encode("a", add_special_tokens=False)
    return marked[: marked.index(bare[0])] if bare else []
