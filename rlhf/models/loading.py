"""`ModelSource` turns the `model` setting into a tokenizer and a config at once, and into weights on demand."""

from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from rlhf.config.base import Settings, as_list
from rlhf.config.model import ModelSettings
from rlhf.errors import UsageError
from rlhf.models import model_utils, pretrained, quantisation
from rlhf.models.chat_template import with_template
from rlhf.models.loaded_base import base_changes, rescaled_layer
from rlhf.models.saved_adapter import CANNOT_BE_REPEATED, CONFIG, SavedAdapter, refuse_unusable

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


class ModelSource:
    """Reads only small files until `load`, so that a mistake in the data is reported before the weights load.

    A run that has begun is checked only against its checkpoint's fingerprint, and skips a new run's checks, so that it
    can always be resumed and exported. `has_begun` marks such a run where the settings name no run folder.
    """

    def __init__(
        self, settings: ModelSettings, trains: bool = True, has_begun: bool = False, auto_class: Any = None
    ) -> None:
        self.settings = settings
        self.given = settings.model
        self.trust = settings.trust_remote_code
        self.trains = trains
        self.is_new_run = not (has_begun or has_checkpoint(settings))
        self.adapter: SavedAdapter | None = None
        self.has_own_embeddings = False  # whether they are not the base checkpoint's, so an adapter must carry them
        if isinstance(self.given, str):
            self._read_named()
        elif isinstance(self.given, nn.Module) and hasattr(self.given, "config"):
            self._read_loaded()
        else:
            raise UsageError(f"model is of type {type(self.given).__name__}. Give a name, folder or loaded model.")
        if self.config.is_encoder_decoder:
            raise UsageError(f"The model '{self.base}' is an encoder-decoder. Give a causal language model.")
        self.auto_class = auto_class or self._language_model_class()
        self.has_adapter = self.adapter is not None or model_utils.has_adapter(self.given)
        if self.has_adapter or settings.lora.rank:
            pretrained.import_bitsandbytes()
        self.quantised = settings.load_in_4bit or quantisation.stays_quantised(self.config)
        self._check_quantisation()
        self.vocabulary_size: int = self.config.get_text_config().vocab_size
        if self.adapter:
            self._check_saved_adapter(self.adapter)
            if rows := self.adapter.embedding_rows(self.skeleton()):
                self.vocabulary_size = rows
                self.has_own_embeddings = True
        elif self.has_adapter:
            self._check_loaded_adapter()
        self.tokenizer = self._tokenizer(settings.tokenizer)
        if settings.chat_template is not None:
            self.tokenizer = with_template(self.tokenizer, settings.chat_template, self.trust)
        if self.tokenizer.vocab_size > self.vocabulary_size:
            raise UsageError(
                f"The tokenizer has {self.tokenizer.vocab_size} tokens, but the model knows {self.vocabulary_size}. "
                "Give the model's own."
            )
        self.context_length = self._context_length()

    def _read_named(self) -> None:
        self.base = _absolute(self.given)
        self.revision = self.settings.revision  # of the base
        if self.revision and Path(self.base).is_dir():
            raise UsageError(f"revision picks a version on the hub, but '{self.given}' is a local folder. Unset it.")
        self.adapter = SavedAdapter.find(self.base, self.revision)
        if self.adapter is None:
            self._read_config("model")
            return
        self.base = _absolute(self.adapter.base)
        self.revision = self.adapter.base_revision
        fix = f"Set base_model_name_or_path in the {CONFIG} of '{self.given}' to where its base model is."
        if not self.base:
            raise UsageError(f"The adapter names no base. {fix}")
        if self.is_new_run:
            self._refuse_two_models(self.adapter)
        try:
            self._read_config("adapter's base")
        except UsageError as error:
            raise UsageError(f"{error} If it has moved: {fix}") from error

    def _read_config(self, role: str) -> None:
        self.config = pretrained.load(transformers.AutoConfig, self.base, role, self.trust, revision=self.revision)

    def _refuse_two_models(self, adapter: SavedAdapter) -> None:
        """transformers puts an adapter on the weights in its folder, but peft on the base that its config names."""
        if any(Path(adapter.name).glob("model*.safetensors")):
            where = adapter.name
        elif SavedAdapter.find(self.base, self.revision):
            where = self.base
        else:
            return
        raise UsageError(
            f"'{where}' holds an adapter where a whole model is, or is wanted, and transformers and peft would make "
            "different models of it. Give each a folder of its own, and merge an adapter that another builds on."
        )

    def _read_loaded(self) -> None:
        if self.settings.revision:
            raise UsageError("revision cannot change a model that is already loaded. Give its name, or unset revision.")
        self.config = self.given.config
        self.base = _absolute(self.config.name_or_path)
        self.revision = None
        if adapter := model_utils.adapter_config(self.given):
            self.base = self.base or _absolute(adapter.base_model_name_or_path or "")
            self.revision = adapter.revision
        pretrained.refuse_float8(self.given, "The model")
        if self.trains:
            quantisation.refuse_untrainable(self.given)

    def _language_model_class(self) -> Any:
        """Of some multimodal checkpoints `AutoModelForCausalLM` loads nothing, and of others only the text part."""
        has_whole = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if has_whole and self.adapter and any("language_model." in key for key in self.adapter.shapes()):
            return transformers.AutoModelForImageTextToText
        return language_model_class(self.config)

    def _check_quantisation(self) -> None:
        settings = self.settings
        if settings.load_in_4bit:
            if pretrained.quantisation_of(self.config):
                if self.is_new_run:
                    quantisation.refuse_second_quantisation(self.config)
            elif not isinstance(self.given, str):
                raise UsageError(
                    "load_in_4bit cannot quantise a model that is already loaded. Give its name or folder."
                )
            elif self.is_new_run:
                quantisation.refuse_little_saving(self.skeleton())
        if self.trains and self.quantised and not (settings.lora.rank or self.has_adapter):
            raise UsageError("Quantised weights cannot be trained. Set lora.rank to train an adapter on them.")

    def _check_saved_adapter(self, adapter: SavedAdapter) -> None:
        is_unrepeatable = adapter.initialisation.startswith(CANNOT_BE_REPEATED)
        if self.is_new_run and (is_unrepeatable or (adapter.changes_base and self.quantised)):
            raise UsageError(
                f"The adapter '{adapter.name}' has init_lora_weights '{adapter.initialisation}', which changed its "
                f"base in a way that cannot be repeated{'' if is_unrepeatable else ' on quantised weights'}. Save it "
                "as plain LoRA, with peft's path_initial_model_for_weight_conversion."
            )
        refuse_unusable(adapter.peft_config(), self.trains)

    def _check_loaded_adapter(self) -> None:
        refuse_unusable(model_utils.adapter_config(self.given), self.trains)
        if not self.trains:
            return
        if len(model_utils.active_adapters(self.given)) > 1:
            raise UsageError("Only one plain LoRA adapter can be trained. Merge the model's adapters into it first.")
        if any(layer.merged or layer.disable_adapters for layer in self.given.modules() if hasattr(layer, "lora_A")):
            raise UsageError(
                "The model's adapter is merged or disabled, so training it would change nothing. "
                "Call unmerge_adapter(), or enable it."
            )

    def _tokenizer(self, setting: Any) -> Any:
        if isinstance(setting, str):
            revisions = {self.base: self.revision, self.given: self.settings.revision}
            return pretrained.load_tokenizer(setting, "model", self.trust, revisions.get(setting))
        if setting is not None:
            return setting
        adapter = self.adapter
        if adapter:
            try:
                return pretrained.load_tokenizer(adapter.name, "adapter", self.trust, adapter.revision)
            except UsageError:  # an adapter is often saved without one
                if any(map(adapter.file, VOCABULARY_FILES)):
                    raise
        if not self.base:
            raise UsageError("The model is already loaded and has no name to find a tokenizer by. Set tokenizer.")
        tokenizer = pretrained.load_tokenizer(self.base, "model", self.trust, self.revision)
        template = adapter and adapter.file("chat_template.jinja")
        return with_template(tokenizer, str(template), self.trust) if template else tokenizer

    def _context_length(self) -> int | None:
        """An episode of several turns has no length in advance, so it ends where LongRoPE would switch."""
        switch = pretrained.longrope_switch(self.config)
        if switch is None or not getattr(self.settings, "has_turns", False):
            return pretrained.context_length(self.config)
        if self.is_new_run and (getattr(self.settings, "max_episode_tokens", None) or 0) > switch:
            raise UsageError(
                f"Past {switch} tokens (original_max_position_embeddings), this model's LongRoPE reads all earlier "
                f"tokens anew, so an episode cannot grow across that length. Set max_episode_tokens to {switch}."
            )
        return switch

    @cached_property
    def generation_config(self) -> Any:
        """The adapter's generation config, or else its base's, or else None."""
        if not isinstance(self.given, str):
            return getattr(self.given, "generation_config", None)
        of_adapter = self.adapter and _generation_config(self.adapter.name, self.adapter.revision)
        return of_adapter or _generation_config(self.base, self.revision)

    def stop_ids(self) -> list[int]:
        """The EOS ids, which are all that we take from a generation config. Its top-k would bias sampling."""
        of_base = self.adapter and _generation_config(self.base, self.revision)
        sources = (self.generation_config, of_base, self.config.get_text_config())
        return [id for source in sources for id in as_list(getattr(source, "eos_token_id", None))]

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """The base, with weights that have a shape but take no memory."""
        return pretrained.skeleton(self.auto_class, self.config, self.trust, dtype, self.revision)

    def load(self, dtype: torch.dtype, device: torch.device, sharded: bool = False) -> Any:
        """Load the model for computing in `dtype`, with its adapter if it has one. It is not yet on its device."""
        if not isinstance(self.given, str):
            self._compare_with_checkpoint()
            return self.given
        if self.adapter is None:
            return self.load_base(dtype, device, sharded)
        # Weights that are memory-mapped for sharding keep the checkpoint's dtype, which would round a change to them.
        base = self.load_base(dtype, device, sharded and not self.adapter.changes_base)
        base.generation_config = self.generation_config or base.generation_config
        return self.adapter.apply_to(base)

    def load_base(self, dtype: torch.dtype, device: torch.device, sharded: bool = False, new_head: bool = False) -> Any:
        checkpoint = (self.auto_class, self.base, "model", self.config)
        model = self.load_weights(*checkpoint, dtype, device, sharded, new_head=new_head, revision=self.revision)
        if self.trains and self.is_new_run:
            quantisation.refuse_untrainable(model)
        return model

    def load_weights(
        self,
        auto_class: Any,
        name: str,
        role: str,
        config: Any,
        compute: torch.dtype,
        device: torch.device,
        sharded: bool,
        **options: Any,
    ) -> Any:
        """Load the policy's or the critic's checkpoint. Only quantised weights are put on the device at once.

        `options` are those of `pretrained.load_weights`.
        """
        is_quantised = pretrained.quantisation_of(config)
        quantises = self.settings.load_in_4bit and not is_quantised
        # Quantising and dequantising make new weights, so then there is nothing to memory-map.
        loader = pretrained.map_weights if sharded and not (is_quantised or quantises) else pretrained.load_weights
        options |= {"dtype": loaded_dtype(config, compute), "allow_unused": not self.is_new_run}
        load = partial(loader, auto_class, name, role, self.trust, **options)
        if quantises:
            return quantisation.load_in_4bit(load, compute, device)
        return load(device_map={"": device}) if quantisation.stays_quantised(config) else load()

    def _compare_with_checkpoint(self) -> None:
        """Refuse to train an adapter on a model in memory that the saved adapter could not reproduce."""
        if not (self.trains and (self.has_adapter or self.settings.lora.rank)):
            return
        layer = rescaled_layer(self.given)
        if layer and self.is_new_run:
            raise UsageError(
                f"The adapter's scale was changed in memory (in {layer}), and a saved adapter does not keep that. "
                "Load it with another lora_alpha in its config instead."
            )
        if not self.base:
            return
        self.has_own_embeddings, changes = base_changes(self.given, self.base, self.revision, self.trust)
        # `from_pretrained` leaves this mark. A model from `from_config` has only a config of the checkpoint it names.
        if changes and not any("_weight_conversions" in vars(module) for module in self.given.modules()):
            self.base = ""
            self.has_own_embeddings = False
        elif changes and self.is_new_run:
            raise UsageError(
                f"The model in memory is no longer the checkpoint '{self.base}' ({changes[0]} differs), but "
                "its adapter would name that as its base, and so load as another model. Save the base with "
                "save_pretrained and give that folder as model, or give an earlier run's model folder."
            )


def language_model_class(config: Any) -> Any:
    """The auto class with which a stock program loads this checkpoint to write text."""
    has_remote_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    is_causal = has_remote_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def has_checkpoint(settings: Settings) -> bool:
    output = getattr(settings, "output", None)
    return bool(output and any(Path(output).glob("checkpoints/iteration-*")))


def _generation_config(name: str, revision: str | None) -> Any:
    with suppress(UsageError):  # the file is optional
        return pretrained.load(transformers.GenerationConfig, name, "generation config", False, revision=revision)
    return None


def _absolute(name: str) -> str:
    """A saved adapter names its base, and must find it from any working directory."""
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def adapter_base(name: str, revision: str | None = None) -> str | None:
    """The base that this adapter names, or None if `name` is no adapter."""
    adapter = SavedAdapter.find(name, revision)
    return adapter.base if adapter else None


def loaded_dtype(config: Any, compute: torch.dtype) -> torch.dtype:
    """Half weights stay half only if that is how they were saved, so that loading never rounds anything."""
    return compute if config.dtype == compute else torch.float32
