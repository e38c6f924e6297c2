"""The trained model → a folder for stock transformers or peft."""

import copy
import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import get_relative_imports

from rlhf.config.base import as_list
from rlhf.models import model_utils, pretrained, saved_adapter
from rlhf.models.loading import ModelSource
from rlhf.runtime import sharding

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
ADAPTER_PARTS = re.compile(r"\.(lora_|modules_to_save|original_module|trainable_tokens)")


def save(model: Any, source: ModelSource, weights: dict[str, Tensor], stop_ids: Collection[int], folder: Path) -> None:
    """The model or its adapter, with `weights` from `gather_weights`."""
    inner = model_utils.unwrapped(model)
    original = inner.generation_config
    inner.generation_config = _generation_config(original, stop_ids)
    try:
        with pretrained.quiet():
            if model_utils.has_adapter(model):
                _save_adapter(model, source, weights, folder)
                inner.generation_config.save_pretrained(folder)
            else:
                model.save_pretrained(folder, state_dict=weights)
                _keep_loadable(model, source, folder)
    finally:
        inner.generation_config = original
    save_preprocessing(inner, source, folder)


def _keep_loadable(model: Any, source: ModelSource, folder: Path) -> None:
    """`AutoModelForCausalLM` knows the text part of some multimodal models, as Mllama's, only by the whole's config."""
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(model.config) not in known and type(source.config) in known and hasattr(source.config, "text_config"):
        whole = copy.deepcopy(source.config)
        vars(whole).pop("quantization_config", None)
        whole.update({"text_config": model.config, "architectures": model.config.architectures, "dtype": model.dtype})
        whole.save_pretrained(folder)


def save_preprocessing(model: Any, source: ModelSource, folder: Path) -> None:
    """The tokenizer, and for a multimodal model what `AutoProcessor` and vLLM need besides."""
    with pretrained.quiet():
        source.tokenizer.save_pretrained(folder)
    if not model_utils.is_multimodal(model) or not source.base:
        return
    # A processor prefers this old file of its own to the tokenizer's template, which is the one that was trained.
    wanted = [*PROCESSOR_FILES, *([] if source.tokenizer.chat_template else ["chat_template.json"])]
    for name in wanted:  # the list grows by the code that each file names
        path = (source.adapter and source.adapter.file(name)) or pretrained.find_file(
            source.base, name, source.revision
        )
        if path and not (folder / name).exists():
            shutil.copyfile(path, folder / name)
            wanted += [f"{module}.py" for module in _own_code(path) if module.isidentifier()]


def _own_code(path: Path) -> list[str]:
    """The modules beside it that a settings file names, or that a module imports."""
    if path.suffix == ".py":
        return get_relative_imports(path)
    classes = json.loads(path.read_bytes()).get("auto_map", {}).values()
    return [name.partition(".")[0] for names in classes for name in as_list(names) if name]


def _save_adapter(model: Any, source: ModelSource, weights: dict[str, Tensor], folder: Path) -> None:
    """As peft does, but only the trained adapter, whatever its name, and with all that finds its base again."""
    from peft import PeftModel, get_peft_model_state_dict

    inner = model_utils.unwrapped(model)
    tensors = get_peft_model_state_dict(
        model, weights, model_utils.active_adapters(model)[0], save_embedding_layers=False
    )
    if source.has_own_embeddings:
        layers = (inner.get_input_embeddings(), inner.get_output_embeddings())
        names = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
        tensors |= {key: weights[key] for key in weights if key.startswith(names) and not ADAPTER_PARTS.search(key)}
    prefix = "" if isinstance(model, PeftModel) else "base_model.model."
    # safetensors refuses two names for one tensor, as tied layers have.
    tensors = {prefix + key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / saved_adapter.WEIGHTS, {"format": "pt"})

    config = copy.deepcopy(model_utils.adapter_config(model))
    config.base_model_name_or_path = source.base or None
    config.revision = source.revision
    config.inference_mode = True
    config.task_type = "CAUSAL_LM"
    causal_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(inner.config), None)
    if model_utils.is_multimodal(inner) and type(inner) is not causal_class and not inner.is_remote_code():
        # For that task peft would load only the text part, or nothing. Without a task, it loads the class named here.
        config.task_type = None
        config.auto_mapping = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
    config.save_pretrained(folder)


def gather_weights(model: Any) -> dict[str, Tensor]:
    """Collective. A tied weight stays one tensor. The blocks' matrices under an adapter are left out."""
    in_blocks = model_utils.weights_in_blocks(model) if model_utils.has_adapter(model) else set()
    weights: dict[str, Tensor] = {}
    seen: dict[int, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in in_blocks and tensor.ndim > 1 and not tensor.requires_grad and not ADAPTER_PARTS.search(name):
            continue
        if id(tensor) not in seen:
            seen[id(tensor)] = sharding.gather_to_main(tensor) if sharding.is_sharded(tensor) else tensor.detach()
        weights[name] = seen[id(tensor)]
    return weights


def _generation_config(original: Any, stop_ids: Collection[int]) -> Any:
    """With the stop tokens of the training, so that `generate` stops where the policy learned to."""
    config = copy.deepcopy(original)
    try:
        config.validate(strict=True)
    except ValueError:  # transformers loads one with `top_k` but no `do_sample`, and then refuses to save it
        config = type(original)(bos_token_id=original.bos_token_id, eos_token_id=original.eos_token_id)
    if added := sorted(set(stop_ids) - set(as_list(config.eos_token_id))):
        config.eos_token_id, config._from_model_config = as_list(config.eos_token_id) + added, False
    return config
