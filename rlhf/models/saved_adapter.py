"""A peft adapter in a folder or on the hub is inspected here, and loaded onto its base."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from rlhf.errors import UsageError, brief
from rlhf.models import model_utils, pretrained
from rlhf.runtime import memory

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# These initialisations subtract the adapter's first values from the base. peft does so again at each load.
CHANGE_THE_BASE = ("pissa", "olora", "loftq")
# These do too, but at random or from data, so that no later load finds the same base.
CANNOT_BE_REPEATED = ("pissa_niter", "corda", "astra", "lora_ga")


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    revision: str | None
    base: str  # empty if it names none
    base_revision: str | None
    initialisation: str  # its init_lora_weights, in lower case

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self | None:
        """The adapter of this name, or None if the name is no adapter."""
        if (path := pretrained.find_file(name, CONFIG, revision)) is None:
            return None
        try:
            config = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"The {CONFIG} of '{name}' is damaged ({brief(error)}). Save it again.") from None
        base = config.get("base_model_name_or_path") or ""
        return cls(name, revision, base, config.get("revision"), str(config.get("init_lora_weights")).lower())

    @property
    def changes_base(self) -> bool:
        return self.initialisation.startswith(CHANGE_THE_BASE)

    def file(self, name: str) -> Path | None:
        return pretrained.find_file(self.name, name, self.revision)

    def peft_config(self) -> Any:
        from peft import PeftConfig

        try:
            return PeftConfig.from_pretrained(self._weights_file().parent)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"peft cannot read the adapter '{self.name}' ({brief(error)}). Upgrade peft.") from error

    def shapes(self) -> dict[str, list[int]]:
        """The shapes of its weights, read from the file's header."""
        try:
            with safe_open(self._weights_file(), "pt") as weights:
                return {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
        except SafetensorError:
            raise UsageError(f"The {WEIGHTS} of '{self.name}' is damaged: download or save it again.") from None

    def embedding_rows(self, base: Any) -> int | None:
        """The size of its vocabulary, if it brings an embedding or output layer of its own."""
        names = [prefix.split(".")[-2] for prefix in model_utils.embedding_prefixes(base)]
        wrappers = ("", "base_layer.", "token_adapter.base_layer.")
        endings = tuple(f".{name}.{wrapper}weight" for name in names for wrapper in wrappers)
        return next((shape[0] for key, shape in self.shapes().items() if key.endswith(endings)), None)

    def _weights_file(self) -> Path:
        if (path := self.file(WEIGHTS)) is None:  # peft would fall back on a pickle
            raise UsageError(f"The adapter '{self.name}' has no {WEIGHTS}. Save it in that form.")
        return path

    def apply_to(self, base: Any) -> Any:
        """A `PeftModel` that holds every weight of the adapter, and none that is random."""
        from peft import PeftModel

        folder = str(self._weights_file().parent)
        added_tokens = _resize(base, self.embedding_rows(base))
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
                model = PeftModel.from_pretrained(base, folder, is_trainable=True, torch_device="cpu")
                # peft loads `modules_to_save` in the base's dtype, which would round away most of their training.
                for weight in model.parameters():
                    if weight.requires_grad:
                        weight.data = weight.data.float()
                report = model.load_adapter(folder, "default", is_trainable=True, torch_device="cpu")
        except (ValueError, KeyError, IndexError, TypeError, RuntimeError) as error:
            if memory.is_out_of_memory(error):
                raise
            raise self.mismatch_error(str(error)) from error
        # After a resize, peft saves a layer of `modules_to_save` a second time, under a name that it never reads.
        if unused := [key for key in report.unexpected_keys if ".modules_to_save." not in key]:
            raise self.mismatch_error(f"the base has no place for {unused[0]}")
        if report.missing_keys:
            raise self.mismatch_error(f"it lacks {report.missing_keys[0]}")
        if added_tokens and not _has_rows_for(base, added_tokens):
            raise self.mismatch_error("it adds tokens, but lacks their rows of the embedding or the output layer")
        return model

    def mismatch_error(self, cause: str) -> UsageError:
        cause = " ".join(cause.split())[:300]
        return UsageError(
            f"The adapter '{self.name}' does not fit its base '{self.base}' ({cause}). Check base_model_name_or_path "
            f"in its {CONFIG}, or merge it into its base with peft and give that model."
        )


def _resize(model: Any, rows: int | None) -> range:
    """Resize the embeddings, and return the added ids. Their rows are NaN, to show any that the adapter lacks."""
    before = len(model.get_input_embeddings().weight)
    if rows is None or rows == before:
        return range(0)
    with pretrained.quiet(), torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in model_utils.embedding_layers(model):
        for weight in layer.parameters():
            weight.data[before:] = torch.nan
    return range(before, rows)


@torch.no_grad()
def _has_rows_for(model: Any, tokens: range) -> bool:
    embedding, head = model_utils.embedding_layers(model)
    embedded = embedding(torch.tensor(tokens, device=model.device))
    logits = head(head.weight.new_ones(1, head.weight.shape[1]))
    for layer in (embedding, head):  # peft keeps the layers that `modules_to_save` replaces, and never runs them
        for weight in layer.parameters():
            weight.data.nan_to_num_()
    return bool(embedded.isfinite().all() and logits.isfinite().all())


def refuse_unusable(config: Any, trains: bool) -> None:
    """Refuse a kind of adapter that cannot be run or trained here. `config` is peft's."""
    kind = getattr(config.peft_type, "value", config.peft_type)
    if config.task_type not in (None, "CAUSAL_LM"):
        task = getattr(config.task_type, "value", config.task_type)
        raise UsageError(f"The model's adapter was made for the task {task}. Give one that was made for CAUSAL_LM.")
    # peft's wrapper works out their inputs anew for each call, and we call the model inside it.
    if config.is_prompt_learning or kind in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None):
        raise UsageError(
            f"The model's adapter ({'aLoRA' if kind == 'LORA' else kind}) acts only through peft's own forward pass. "
            "Give a model with a plain LoRA adapter, or with none."
        )
    if trains and kind != "LORA":
        raise UsageError(
            f"Only a LoRA adapter can be trained, and the model's is {kind}. Merge it into the model first."
        )
