"""A trained model is saved as a folder that stock transformers or peft can load."""

import copy
import json
import re
import shutil
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import get_relative_imports

from rlhf.config.base import as_list
from rlhf.models import model_utils, pretrained, saved_adapter
from rlhf.models.loading import ModelSource
from rlhf.models.patching import Patch, patched
from rlhf.runtime import sharding

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
ADAPTER_PARTS = re.compile(r"\.(lora_|modules_to_save|original_module|trainable_tokens)")


def save(model: Any, source: ModelSource, weights: dict[str, Tensor], stop_ids: Collection[int], folder: Path) -> None:
    """Save the model or its adapter. `weights` come from `gather_weights`."""
    inner = model_utils.unwrapped(model)
    generation_config = _generation_config(inner.generation_config, stop_ids)
    with patched(Patch(vars(inner), "generation_config", generation_config)), pretrained.quiet():
        if model_utils.has_adapter(model):
            _save_adapter(model, source, weights, folder)
            generation_config.save_pretrained(folder)
        else:
            model.save_pretrained(folder, state_dict=weights)
            _keep_loadable(model, source, folder)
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
    """Save the tokenizer and, for a multimodal model, the files that `AutoProcessor` and vLLM need."""
    with pretrained.quiet():
        source.tokenizer.save_pretrained(folder)
    if not model_utils.is_multimodal(model) or not source.base:
        return
    # A processor prefers this old file of its own to the tokenizer's template, which is the one that was trained.
    files = [*PROCESSOR_FILES, *([] if source.tokenizer.chat_template else ["chat_template.json"])]
    for name in files:  # the list grows by the code that each file names
        in_adapter = source.adapter and source.adapter.file(name)
        path = in_adapter or pretrained.find_file(source.base, name, source.revision)
        if path and not (folder / name).exists():
            shutil.copyfile(path, folder / name)
            files += [f"{module}.py" for module in _referenced_modules(path) if module.isidentifier()]


def _referenced_modules(path: Path) -> list[str]:
    """The neighbouring modules that a JSON file's `auto_map` names, or that a Python file imports."""
    if path.suffix == ".py":
        return get_relative_imports(path)
    classes = json.loads(path.read_bytes()).get("auto_map", {}).values()
    return [name.partition(".")[0] for names in classes for name in as_list(names) if name]


def _save_adapter(model: Any, source: ModelSource, weights: dict[str, Tensor], folder: Path) -> None:
    """Save as peft does, but only the trained adapter, whatever its name, and with all that identifies its base."""
    from peft import PeftModel, get_peft_model_state_dict

    inner = model_utils.unwrapped(model)
    tensors = get_peft_model_state_dict(
        model, weights, model_utils.active_adapters(model)[0], save_embedding_layers=False
    )
    if source.has_own_embeddings:
        names = model_utils.embedding_prefixes(model)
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
    """Collective: gather the state dict on rank 0. Under an adapter, the blocks' frozen matrices are left out."""
    in_blocks = model_utils.weights_in_blocks(model) if model_utils.has_adapter(model) else set()

    @cache  # so a tied weight stays one tensor
    def gather(tensor: Tensor) -> Tensor:
        return sharding.gather_to_main(tensor) if sharding.is_sharded(tensor) else tensor.detach()

    weights = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor not in in_blocks or tensor.ndim < 2 or tensor.requires_grad or ADAPTER_PARTS.search(name):
            weights[name] = gather(tensor)
    return weights


def _generation_config(original: Any, stop_ids: Collection[int]) -> Any:
    """A copy with the training's stop tokens, so that `generate` stops where the policy learned to."""
    config = copy.deepcopy(original)
    try:
        config.validate(strict=True)
    except ValueError:  # transformers loads one with `top_k` but no `do_sample`, and then refuses to save it
        config = type(original)(bos_token_id=original.bos_token_id, eos_token_id=original.eos_token_id)
    if added := sorted(set(stop_ids) - set(as_list(config.eos_token_id))):
        config.eos_token_id = as_list(config.eos_token_id) + added
        config._from_model_config = False
    return config
