"""Reading a reward model as the tool that trained it saved it: whole or as an adapter, and with any of their heads."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from rlhf import pretrained
from rlhf.errors import UsageError, brief

ROLE = "reward model"
# The last layer of a head, by the names that transformers and OpenRLHF give it. Its rows are the outputs.
OUTPUT_LAYER = re.compile(r"(?:base_model\.model\.)?(score|value_head|classifier|\w+\.out_proj)\.weight")
Shapes = dict[str, list[int]]


def load_reward_model(name: str, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """The model for `dtype`, whose weights the caller has yet to convert to it."""
    base = _adapter_base(name)
    model = _whole(name, trust_remote_code, dtype) if base is None else _adapted(name, base, trust_remote_code, dtype)
    if any(weight.is_floating_point() and weight.element_size() == 1 for weight in model.parameters()):
        raise UsageError(f"The {ROLE} '{name}' is quantised to fp8, which is not supported. Give it in bf16 or 4 bits.")
    return model


def load_reward_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """An adapter is often saved without one, and then has its base's."""
    base = _adapter_base(name)
    source = base if base and _file(name, "tokenizer_config.json") is None else name
    return pretrained.load_tokenizer(source, ROLE, trust_remote_code)


def _whole(name: str, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    config = pretrained.load(transformers.AutoConfig, name, ROLE, trust_remote_code)
    shapes = _head_shapes(name)
    if any(key.startswith("v_head.") for key in shapes):
        raise UsageError(
            f"'{name}' cannot be the {ROLE}: it is a language model with TRL's value head (v_head), which estimates "
            "a policy's returns. Give a sequence classifier, such as `rlhf train-reward` or TRL's RewardTrainer saves."
        )
    _fit_labels(name, config, shapes)
    options: dict[str, Any] = {"config": config}
    auto_class = transformers.AutoModelForSequenceClassification
    if any(architecture.endswith("ForTokenClassification") for architecture in config.architectures or ()):
        if shapes.get("score.weight", [0])[0] != 1:
            raise UsageError(
                f"'{name}' cannot be the {ROLE}: it is a token classifier, and not a decoder with one score for each "
                "token, as verl's are. Give a sequence classifier, or call this model from a reward function."
            )
        auto_class = transformers.AutoModelForTokenClassification
    elif head := getattr(config, "value_head_prefix", "value_head" if "value_head.weight" in shapes else None):
        # OpenRLHF reads the last token even if that is the pad token, as transformers does for a model without one.
        config.get_text_config().pad_token_id = None
        options |= {} if head == "score" else {"key_mapping": {rf"^{re.escape(head)}\.": "score."}}
    return pretrained.map_weights(_WithOptions(auto_class, options), name, ROLE, trust_remote_code, dtype=dtype)


def _adapted(name: str, base: str, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """The adapter is not merged, since that would round a small one away in half precision."""
    pretrained.import_bitsandbytes()
    import peft

    settings = peft.PeftConfig.from_pretrained(name)
    shapes = _shapes(_file(name, "adapter_model.safetensors"))
    if not shapes:  # peft would fall back on a pickle
        raise UsageError(
            f"The adapter '{name}' has no adapter_model.safetensors that can be read. Save it in that form."
        )
    if settings.task_type not in ("SEQ_CLS", None) or settings.is_prompt_learning:
        raise UsageError(
            f"The adapter '{name}' cannot be the {ROLE}: it is a {settings.peft_type.value} adapter for "
            f"{settings.task_type}. Give one such as LoRA, with task_type SEQ_CLS, or a whole sequence classifier."
        )
    revision = {"revision": settings.revision} if settings.revision else {}
    own_config = _file(name, "config.json") is not None  # which may name the labels
    source, source_options = (name, {}) if own_config else (base, revision)
    config = pretrained.load(
        transformers.AutoConfig, source, f"base of the {ROLE}", trust_remote_code, **source_options
    )
    _fit_labels(name, config, shapes)
    options = {"config": config} | revision
    auto_class = _WithOptions(transformers.AutoModelForSequenceClassification, options)
    model = pretrained.map_weights(auto_class, base, f"base of the {ROLE}", trust_remote_code, True, dtype=dtype)
    if lost := [key for key in vars(model)[pretrained.NEW_WEIGHTS] if f"base_model.model.{key}" not in shapes]:
        raise UsageError(
            f"The adapter '{name}' cannot be the {ROLE}: its head was not saved, and its base has no {lost[0]} either. "
            "Train it with task_type SEQ_CLS, or with the head in modules_to_save."
        )
    embeddings = (
        shape[0] for key, shape in shapes.items() if re.search(r"(embed_tokens|wte)\.(base_layer\.)?weight", key)
    )
    if (vocabulary := next(embeddings, None)) and vocabulary != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)  # the adapter has every row
    try:
        wrapped = peft.PeftModel.from_pretrained(model, name, torch_device="cpu")
    except (KeyError, RuntimeError, ValueError) as error:
        raise UsageError(f"The adapter '{name}' does not fit its base '{base}' ({brief(error)}). Check it.") from error
    loaded = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=bool(vocabulary))
    if unmatched := sorted(shapes.keys() ^ loaded.keys()):
        raise UsageError(
            f"The adapter '{name}' does not fit its base '{base}' as a sequence classifier: only one of them has "
            f"{unmatched[0]}. Merge it with the library that trained it, and give the whole model."
        )
    return wrapped.get_base_model().eval()


class _WithOptions:
    """An auto class of transformers, which loads with these options in place of any others of their names."""

    def __init__(self, auto_class: Any, options: dict[str, Any]) -> None:
        self.auto_class = auto_class
        self.options = options

    def from_pretrained(self, name: str, **options: Any) -> Any:
        merged = options | self.options
        merged.pop("num_labels", None)  # the config has it
        return self.auto_class.from_pretrained(name, **merged)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.auto_class, name)


def _fit_labels(name: str, config: Any, shapes: Shapes) -> None:
    """A config that does not count its labels gets transformers' two, so the saved head decides."""
    outputs = next((shape[0] for key, shape in shapes.items() if OUTPUT_LAYER.fullmatch(key)), config.num_labels)
    if outputs == config.num_labels:
        return
    if any(not label.startswith("LABEL_") for label in config.id2label.values()) and outputs > 1:
        raise UsageError(
            f"The {ROLE} '{name}' has {outputs} outputs, but its config names {config.num_labels} labels. "
            "Correct id2label and num_labels in its config.json."
        )
    config.num_labels = outputs


def _adapter_base(name: str) -> str | None:
    """None unless this names an adapter alone. transformers itself applies one that lies beside its base's weights."""
    file = _file(name, "adapter_config.json")
    if file is None or _head_shapes(name):
        return None
    if base := json.loads(file.read_text(encoding="utf-8")).get("base_model_name_or_path"):
        return base
    raise UsageError(f"The adapter '{name}' names no base. Set base_model_name_or_path in its adapter_config.json.")


def _head_shapes(name: str) -> Shapes:
    """Of the weights in the file or the shards that hold the head. Only their headers are read."""
    if index := _file(name, "model.safetensors.index.json"):
        places = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
        files = {file for key, file in places.items() if OUTPUT_LAYER.fullmatch(key) or key.startswith("v_head.")}
    else:
        files = {"model.safetensors"}
    return {key: shape for file in sorted(files) for key, shape in _shapes(_file(name, file)).items()}


def _shapes(file: Path | None) -> Shapes:
    if file is not None:
        with suppress(SafetensorError), safe_open(file, "pt") as weights:  # loading it will say that it is damaged
            return {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
    return {}


def _file(name: str, file: str) -> Path | None:
    try:
        path = cached_file(name, file)
    except (OSError, ValueError):  # if the whole model is missing, loading it will say so
        return None
    return Path(path) if path else None
