"""This loads a reward model as the tool that trained it saved it: whole or as an adapter, with that tool's head."""

import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open

from rlhf.errors import UsageError, brief
from rlhf.models import pretrained

ROLE = "reward model"
BASE_ROLE = "base of the reward model"
# The last layer of a head, by the names that transformers and OpenRLHF give it. Its rows are the outputs.
OUTPUT_LAYER = re.compile(r"(?:base_model\.model\.)?(score|value_head|classifier|\w+\.out_proj)\.weight")
EMBEDDINGS = re.compile(r"(embed_tokens|wte)\.(base_layer\.)?weight")
Shapes = dict[str, list[int]]

_find_file = partial(pretrained.find_file, revision=None)


class _BaseModel(NamedTuple):
    name: str
    revision: str | None


def load_reward_model(name: str, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """Loads the model for use in `dtype`. The caller has yet to convert its weights."""
    base = _adapter_base(name)
    config = reward_config(name, trust_remote_code)
    if base is None:
        return _load_full_model(name, config, trust_remote_code, dtype)
    return _load_adapter(name, base, config, trust_remote_code, dtype)


def reward_config(name: str, trust_remote_code: bool) -> Any:
    """An adapter uses its base's config, unless it was saved with one, which may name the labels."""
    base = _adapter_base(name)
    if base is None or _find_file(name, "config.json"):
        return pretrained.load(transformers.AutoConfig, name, ROLE, trust_remote_code)
    return pretrained.load(transformers.AutoConfig, base.name, BASE_ROLE, trust_remote_code, revision=base.revision)


def load_reward_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """An adapter is often saved without a tokenizer, and then uses its base's."""
    base = _adapter_base(name)
    if base is None or _find_file(name, "tokenizer_config.json"):
        return pretrained.load_tokenizer(name, ROLE, trust_remote_code)
    return pretrained.load_tokenizer(base.name, BASE_ROLE, trust_remote_code, base.revision)


def _load_full_model(name: str, config: Any, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    shapes = _head_shapes(name)
    if any(key.startswith("v_head.") for key in shapes):
        raise UsageError(
            f"'{name}' cannot be the {ROLE}: it is a language model with TRL's value head (v_head), which estimates "
            "a policy's returns. Give a sequence classifier, such as `rlhf train-reward` or TRL's RewardTrainer saves."
        )
    _set_num_labels(name, config, shapes)
    options: dict[str, Any] = {"config": config}
    default_head = "value_head" if "value_head.weight" in shapes else None
    auto_class = transformers.AutoModelForSequenceClassification
    if any(architecture.endswith("ForTokenClassification") for architecture in config.architectures or ()):
        if shapes.get("score.weight", [0])[0] != 1:
            raise UsageError(
                f"'{name}' cannot be the {ROLE}: it is a token classifier, and not a decoder with one score for each "
                "token, as verl's are. Give a sequence classifier, or call this model from a reward function."
            )
        auto_class = transformers.AutoModelForTokenClassification
    elif head := getattr(config, "value_head_prefix", default_head):
        # OpenRLHF reads the last token even if that is the pad token, as transformers does for a model without one.
        config.get_text_config().pad_token_id = None
        if head != "score":
            options["key_mapping"] = {rf"^{re.escape(head)}\.": "score."}
    return pretrained.map_weights(auto_class, name, ROLE, trust_remote_code, dtype=dtype, **options)


def _load_adapter(name: str, base: _BaseModel, config: Any, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """The adapter is not merged, since that would round a small one away in half precision."""
    pretrained.import_bitsandbytes()
    import peft

    peft_config = peft.PeftConfig.from_pretrained(name)
    shapes = _shapes(_find_file(name, "adapter_model.safetensors"))
    if not shapes:  # peft would fall back on a pickle
        raise UsageError(
            f"The adapter '{name}' has no adapter_model.safetensors that can be read. Save it in that form."
        )
    if peft_config.task_type not in ("SEQ_CLS", None) or peft_config.is_prompt_learning:
        raise UsageError(
            f"The adapter '{name}' cannot be the {ROLE}: it is a {peft_config.peft_type.value} adapter for "
            f"{peft_config.task_type}. Give one such as LoRA, with task_type SEQ_CLS, or a whole sequence classifier."
        )
    _set_num_labels(name, config, shapes)
    options: dict[str, Any] = {"dtype": dtype, "revision": base.revision, "config": config}
    model = pretrained.map_weights(_WithLabelsOfConfig, base.name, BASE_ROLE, trust_remote_code, True, **options)
    if missing := [key for key in vars(model)[pretrained.NEW_WEIGHTS] if f"base_model.model.{key}" not in shapes]:
        raise UsageError(
            f"The adapter '{name}' cannot be the {ROLE}: its head was not saved, and its base has no {missing[0]} "
            "either. Train it with task_type SEQ_CLS, or with the head in modules_to_save."
        )
    vocabulary_size = next((shape[0] for key, shape in shapes.items() if EMBEDDINGS.search(key)), None)
    if vocabulary_size and vocabulary_size != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)  # the adapter has every row
    try:
        wrapped = peft.PeftModel.from_pretrained(model, name, torch_device="cpu")
    except (KeyError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"The adapter '{name}' does not fit its base '{base.name}' ({brief(error)}). Check it."
        ) from error
    loaded = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=bool(vocabulary_size))
    if unmatched := sorted(shapes.keys() ^ loaded.keys()):
        raise UsageError(
            f"The adapter '{name}' does not fit its base '{base.name}' as a sequence classifier: only one of them has "
            f"{unmatched[0]}. Merge it with the library that trained it, and give the whole model."
        )
    return wrapped.get_base_model().eval()


class _WithLabelsOfConfig:
    """An auto class that ignores `num_labels`, since a head that an adapter will fill needs the config's count."""

    from_config = transformers.AutoModelForSequenceClassification.from_config

    @staticmethod
    def from_pretrained(name: str, num_labels: int, **options: Any) -> Any:
        return transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)


def _set_num_labels(name: str, config: Any, shapes: Shapes) -> None:
    """A config without a count of labels gets transformers' default of two, so the saved head decides."""
    outputs = next((shape[0] for key, shape in shapes.items() if OUTPUT_LAYER.fullmatch(key)), config.num_labels)
    if outputs == config.num_labels:
        return
    if any(not label.startswith("LABEL_") for label in config.id2label.values()) and outputs > 1:
        raise UsageError(
            f"The {ROLE} '{name}' has {outputs} outputs, but its config names {config.num_labels} labels. "
            "Correct id2label and num_labels in its config.json."
        )
    config.num_labels = outputs


def _adapter_base(name: str) -> _BaseModel | None:
    """None unless `name` holds only an adapter. transformers applies one that lies beside its base's weights."""
    file = _find_file(name, "adapter_config.json")
    if file is None or _head_shapes(name):
        return None
    settings = json.loads(file.read_text(encoding="utf-8"))
    if base := settings.get("base_model_name_or_path"):
        return _BaseModel(base, settings.get("revision"))
    raise UsageError(f"The adapter '{name}' names no base. Set base_model_name_or_path in its adapter_config.json.")


def _head_shapes(name: str) -> Shapes:
    """The shapes of all weights in the files that hold the head. Only the files' headers are read."""
    if index := _find_file(name, "model.safetensors.index.json"):
        weight_map = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
        files = {file for key, file in weight_map.items() if OUTPUT_LAYER.fullmatch(key) or key.startswith("v_head.")}
    else:
        files = {"model.safetensors"}
    return {key: shape for file in sorted(files) for key, shape in _shapes(_find_file(name, file)).items()}


def _shapes(file: Path | None) -> Shapes:
    if file is not None:
        with suppress(SafetensorError), safe_open(file, "pt") as weights:  # the load reports a damaged file
            return {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
    return {}
