"""The trained model → a folder for stock transformers or peft."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from rlhf import anatomy, pretrained
from rlhf.policy.network import Trunk
from rlhf.runtime import sharding
from rlhf.settings import as_list


def save(model: Any, tokenizer: Any, weights: dict[str, Tensor], stop_ids: Collection[int], folder: Path) -> None:
    """The model or its adapter, with `weights` from `whole_weights`."""
    inner = Trunk(model).model
    original, quantiser = inner.generation_config, getattr(inner, "hf_quantizer", None)
    inner.generation_config = _generation_config(original, stop_ids)
    if quantiser and anatomy.has_adapter(model):
        inner.hf_quantizer = None  # with one, transformers ignores `weights` and reads the model's own
    try:
        with pretrained.quiet():
            model.save_pretrained(folder, state_dict=weights)
            tokenizer.save_pretrained(folder)
    finally:
        inner.generation_config, inner.hf_quantizer = original, quantiser


def whole_weights(model: Any) -> dict[str, Tensor]:
    """Collective. A tied weight stays one tensor in a model. In an adapter, transformers can save it only as two."""
    has_adapter = anatomy.has_adapter(model)
    unneeded = {id(w) for w in anatomy.weights_in_blocks(model) if not w.requires_grad and has_adapter}
    weights: dict[str, Tensor] = {}
    seen: dict[int, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in seen:
            weights[name] = seen[id(tensor)].clone() if has_adapter else seen[id(tensor)]
        elif id(tensor) not in unneeded:
            weights[name] = seen[id(tensor)] = sharding.whole(tensor) if sharding.is_split(tensor) else tensor.detach()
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
