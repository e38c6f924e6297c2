"""The trained model → a folder for stock transformers or peft."""

import copy
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from rlhf import pretrained
from rlhf.policy.policy import Policy
from rlhf.runtime import sharding
from rlhf.settings import as_list


def model_writer(policy: Policy, stop_ids: Collection[int]) -> Callable[[Path], None]:
    """Collective. On the main process, the function that it returns saves the model or adapter, and the tokenizer."""
    weights, model = _weights(policy), policy.module.actor.model

    def write(folder: Path) -> None:
        original = model.generation_config
        model.generation_config = _generation_config(original, stop_ids)
        try:
            with pretrained.quiet():
                policy.model.save_pretrained(folder, state_dict=weights)
                policy.tokenizer.save_pretrained(folder)
        finally:
            model.generation_config = original

    return write


def _weights(policy: Policy) -> dict[str, Tensor]:
    """A tied weight stays one tensor in a model. In an adapter, transformers can save it only as two."""
    has_adapter = bool(getattr(policy.model, "peft_config", None))
    weights: dict[str, Tensor] = {}
    seen: dict[int, Tensor] = {}
    for name, tensor in policy.model.state_dict(keep_vars=True).items():
        if id(tensor) in seen:
            weights[name] = seen[id(tensor)].clone() if has_adapter else seen[id(tensor)]
        else:
            weights[name] = seen[id(tensor)] = sharding.whole(tensor) if policy.runtime.sharded else tensor.detach()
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
