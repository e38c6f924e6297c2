"""The `model` setting → a tokenizer and a configuration at once, and the weights when they are needed."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers.utils import find_adapter_config_file

from rlhf import anatomy, pretrained
from rlhf.errors import UsageError
from rlhf.policy.settings import ModelSettings
from rlhf.settings import as_list


class ModelSource:
    """Reads only small files until `load`, so that a mistake in the data costs no wait for the weights."""

    def __init__(self, settings: ModelSettings, trains: bool = True) -> None:
        self.settings, self.given, self.trust = settings, settings.model, settings.trust_remote_code
        self.adapter: str | None = None
        if isinstance(self.given, str):
            self.base = _absolute(self.given)
            if (base := adapter_base(self.base)) is not None:
                self.adapter, self.base = self.base, base
            self.config = pretrained.load(transformers.AutoConfig, self.base, "model", self.trust)
        elif isinstance(self.given, nn.Module) and hasattr(self.given, "config"):
            self.config = self.given.config
            self.base = self.config.name_or_path
        else:
            raise UsageError(f"model is of type {type(self.given).__name__}. Give a name, folder or loaded model.")
        if self.config.is_encoder_decoder:
            raise UsageError(f"The model '{self.base}' is an encoder-decoder. Give a causal language model.")
        self.has_adapter = self.adapter is not None or anatomy.has_adapter(self.given)
        self.quantised = settings.load_in_4bit or _comes_quantised(self.config)
        self._check_quantisation(trains)
        if self.has_adapter or settings.lora.rank:
            pretrained.import_bitsandbytes()
        self.tokenizer = self._tokenizer(settings.tokenizer)
        self.vocabulary_size: int = self.config.get_text_config().vocab_size
        if (needed := self.tokenizer.vocab_size) > (known := self.vocabulary_size):
            raise UsageError(f"The tokenizer has {needed} tokens, but the model knows {known}. Give the model's own.")

    @property
    def context_length(self) -> int | None:
        return pretrained.context_length(self.config)

    def stop_ids(self) -> list[int]:
        """All that we take from a generation config: its top-k or penalties would bias the sample."""
        generation = getattr(self.given, "generation_config", None)
        if isinstance(self.given, str):
            try:
                generation = pretrained.load(transformers.GenerationConfig, self.base, "generation config", False)
            except UsageError:  # the file is optional
                generation = None
        sources = (generation, self.config.get_text_config())
        return [id for source in sources for id in as_list(getattr(source, "eos_token_id", None))]

    def load(self, dtype: torch.dtype, device: torch.device, sharded: bool = False) -> Any:
        """The model for computing in `dtype`, with its adapter if it has one. It has yet to be placed."""
        if not isinstance(self.given, str):
            return self.given
        model = self.load_base(dtype, device, sharded)
        return model if self.adapter is None else with_adapter(model, self.adapter)

    def load_base(self, dtype: torch.dtype, device: torch.device, sharded: bool = False) -> Any:
        auto_class = transformers.AutoModelForCausalLM
        return load_model(auto_class, self.base, "model", self.config, self.settings, dtype, device, sharded)

    def _check_quantisation(self, trains: bool) -> None:
        settings = self.settings
        if settings.load_in_4bit and not _comes_quantised(self.config) and not isinstance(self.given, str):
            raise UsageError("load_in_4bit cannot quantise a model that is already loaded. Give its name or folder.")
        if trains and self.quantised and not (settings.lora.rank or self.has_adapter):
            raise UsageError("Quantised weights cannot be trained. Set lora.rank to train an adapter on them.")

    def _tokenizer(self, given: Any) -> Any:
        if isinstance(given, str):
            return pretrained.load_tokenizer(given, "model", self.trust)
        if given is not None:
            return given
        if self.adapter is not None:
            try:
                return pretrained.load_tokenizer(self.adapter, "adapter", self.trust)
            except UsageError:  # an adapter is often saved without one
                pass
        if not self.base:
            raise UsageError("The model is already loaded and has no name to find a tokenizer by. Set tokenizer.")
        return pretrained.load_tokenizer(self.base, "model", self.trust)


def _absolute(name: str) -> str:
    """A saved adapter names its base, and must find it from any working directory."""
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def adapter_base(name: str) -> str | None:
    """None unless this names an adapter."""
    try:
        path = find_adapter_config_file(name)
    except (OSError, ValueError):  # loading it as a model will say what is wrong
        return None
    return (json.loads(Path(path).read_text(encoding="utf-8"))["base_model_name_or_path"] or "") if path else None


def load_model(
    auto_class: Any,
    name: str,
    role: str,
    config: Any,
    settings: ModelSettings,
    compute: torch.dtype,
    device: torch.device,
    sharded: bool,
    new_head: bool = False,
) -> Any:
    """The policy's or the critic's weights. Only quantised ones are put on the device at once."""
    arguments = (auto_class, name, role, settings.trust_remote_code, new_head)
    dtype = loaded_dtype(config, compute)
    if _comes_quantised(config):
        return pretrained.load_weights(*arguments, dtype=dtype, device_map={"": device})
    if not settings.load_in_4bit:
        return (pretrained.map_weights if sharded else pretrained.load_weights)(*arguments, dtype=dtype)
    four_bits = _four_bits(compute)
    before = anatomy.fingerprint(pretrained.load_weights(*arguments, dtype="auto"))  # mapped, not read
    model = pretrained.load_weights(*arguments, dtype=dtype, device_map={"": device}, quantization_config=four_bits)
    vars(model)[anatomy.BEFORE_QUANTISING] = before
    for weight in filter(torch.is_floating_point, model.parameters()) if device.type == "cpu" else ():
        weight.data = weight.data.clone()  # one view of the checkpoint would keep all of it in memory
    return model


def loaded_dtype(config: Any, compute: torch.dtype) -> torch.dtype:
    """Half weights stay half only if that is how they were saved, so that loading never rounds anything."""
    return compute if config.dtype == compute else torch.float32


def _comes_quantised(config: Any) -> bool:
    return getattr(config, "quantization_config", None) is not None


def _four_bits(compute: torch.dtype) -> Any:
    if find_spec("bitsandbytes") is None:
        raise UsageError("load_in_4bit needs bitsandbytes. Run `pip install bitsandbytes`.")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=compute
    )


def with_adapter(model: Any, adapter: str) -> Any:
    from peft import PeftModel, set_peft_model_state_dict

    try:
        file = transformers.utils.cached_file(adapter, "adapter_model.safetensors")
    except OSError:  # peft would fall back on a pickle
        raise UsageError(f"The adapter '{adapter}' has no adapter_model.safetensors. Save it in that form.") from None
    model = PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
    # peft loads `modules_to_save` in the base's dtype, which would round away most of their training.
    if rounded := [weight for weight in model.parameters() if weight.requires_grad and weight.dtype != torch.float32]:
        for weight in rounded:
            weight.data = weight.data.float()
        set_peft_model_state_dict(model, load_file(file))
    return model
