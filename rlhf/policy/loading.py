"""The `model` setting → a tokenizer and a configuration at once, and the weights when they are needed."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils import find_adapter_config_file

from rlhf import pretrained
from rlhf.errors import UsageError
from rlhf.policy.settings import PolicySettings
from rlhf.settings import as_list


class ModelSource:
    """Reads only small files until `load`, so that a mistake in the data costs no wait for the weights."""

    def __init__(self, settings: PolicySettings) -> None:
        self.given, self.trust = settings.model, settings.trust_remote_code
        self.adapter: str | None = None
        if isinstance(self.given, str):
            self.base = _absolute(self.given)
            if adapter_config := _adapter_config(self.base):
                self.adapter, self.base = self.base, adapter_config["base_model_name_or_path"] or ""
            self.config = pretrained.load(transformers.AutoConfig, self.base, "model", self.trust)
        elif isinstance(self.given, nn.Module) and hasattr(self.given, "config"):
            self.config = self.given.config
            self.base = self.config.name_or_path
        else:
            raise UsageError(f"model is of type {type(self.given).__name__}. Give a name, folder or loaded model.")
        if self.config.is_encoder_decoder:
            raise UsageError(f"The model '{self.base}' is an encoder-decoder. Give a causal language model.")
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

    def load(self, dtype: torch.dtype) -> Any:
        """The model for computing in `dtype`, with its adapter if it has one."""
        if not isinstance(self.given, str):
            return self.given
        # Half weights stay half only if that is how they were saved, so that loading never rounds anything.
        stored = dtype if self.config.dtype == dtype else torch.float32
        model = pretrained.load_weights(transformers.AutoModelForCausalLM, self.base, "model", self.trust, dtype=stored)
        return model if self.adapter is None else _with_adapter(model, self.adapter)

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


def _adapter_config(name: str) -> dict[str, Any] | None:
    try:
        path = find_adapter_config_file(name)
    except (OSError, ValueError):  # loading it as a model will say what is wrong
        return None
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else None


def _with_adapter(model: Any, adapter: str) -> Any:
    from peft import PeftModel

    try:
        transformers.utils.cached_file(adapter, "adapter_model.safetensors")
    except OSError:  # peft would fall back on a pickle
        raise UsageError(f"The adapter '{adapter}' has no adapter_model.safetensors. Save it in that form.") from None
    return PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")


def fingerprint(model: nn.Module) -> str:
    """Tells starting models apart by a sample of every weight. The same on every device and in every precision."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        flat = parameter.detach().flatten()
        digest.update(flat[:: len(flat) // 1021 + 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
