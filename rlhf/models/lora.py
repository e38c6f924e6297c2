"""A new LoRA adapter is added from the `lora` settings, and any entry that would have no effect is refused."""

import re
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf.config.model import LoraSettings
from rlhf.errors import UsageError, brief, suggestion
from rlhf.models import model_utils

ALL_LINEAR = "all-linear"
# transformers stacks a mixture's experts in these tensors. Each stands for the layers of any one set of names.
STACKED_LAYERS = {"gate_up_proj": [{"gate_proj", "up_proj"}, {"w1", "w3"}], "down_proj": [{"w2"}]}


def refuse_ineffective_entries(model: Any, lora: LoraSettings) -> None:
    """Refuse a name that matches no layer. peft ignores it, as long as another name matches."""
    modules = _text_modules(model)
    for suffix in lora.modules_to_save or ():
        if not any(name.endswith(suffix) for name in modules):
            hint = suggestion(suffix, map(_leaf, modules))
            raise UsageError(
                f"lora.modules_to_save has '{suffix}', but the model reads text through no such layer.{hint} Remove it."
            )
    targets = lora.target_modules
    if targets == ALL_LINEAR:
        return
    experts = _expert_targets(model, targets)
    if isinstance(targets, str):
        idle = [] if experts or _matching(modules, targets) else [targets]
    else:
        stacked_layers = {
            layer for tensor in experts for layers in STACKED_LAYERS.get(_leaf(tensor), []) for layer in layers
        }
        idle = [entry for entry in targets if not (_matching([*modules, *experts], [entry]) or entry in stacked_layers)]
    if idle or not targets:
        linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
        choices = sorted({*map(_leaf, linear), *map(_short_name, model_utils.expert_tensors(model))})
        hint = suggestion(idle[0], choices) if len(idle) == 1 else ""
        raise UsageError(
            f"lora.target_modules has {', '.join(map(repr, idle)) or 'no entry'}, but the model reads text through no "
            f"such layer.{hint} Choose from {', '.join(choices)}, or set '{ALL_LINEAR}'."
        )


@torch.no_grad()
def refuse_bypassed_entries(model: Any, lora: LoraSettings) -> None:
    """Refuse a target whose layers are never called. Call this with the adapter added and the weights gathered.

    A model may read a layer's weight without calling the layer, as Jamba does with `dt_proj`, and so bypass its
    adapter.
    """
    if isinstance(lora.target_modules, str):
        return
    # Experts are left out, because which of them run depends on the text.
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A") and "expert" not in name}
    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: called.add(module)))
        model(**model_utils.unpadded_inputs(torch.zeros(1, 4, dtype=torch.long, device=model.device)))
    for entry in lora.target_modules:
        names = _matching(layers, [entry])
        if names and called.isdisjoint(layers[name] for name in names):
            raise UsageError(
                f"lora.target_modules has '{entry}', but a {type(model).__name__} never calls that layer, so its "
                "adapter would do nothing. Remove it."
            )


def add_adapter(model: Any, lora: LoraSettings, seed: int) -> None:
    from peft import LoraConfig

    # Some routers pass for linear layers but return a tuple, on which peft would fail.
    routers = [
        re.escape(name)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
    ]
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.target_modules,
        target_parameters=_expert_targets(model, lora.target_modules) or None,
        exclude_modules="|".join(filter(None, [_outside_text(model), *routers])) or None,
        modules_to_save=lora.modules_to_save,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft corrects it, for each GPT-2 layer
        warnings.filterwarnings("ignore", message=".*no module was matched")  # where only experts are adapted
        try:
            model.add_adapter(config)
        except ValueError as error:
            raise UsageError(f"Cannot add the adapter ({brief(error)}). Check lora.target_modules.") from error
    # Initialise again from peft's distributions, since peft rounds to whatever dtype the base was loaded in.
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.is_meta:  # only its shape is wanted
            continue
        if ".lora_A." in name:
            bound = weight.shape[1:].numel() ** -0.5
            weight.data = torch.empty(weight.shape).uniform_(-bound, bound, generator=generator).to(weight.device)
        elif ".lora_embedding_B." in name:
            weight.data = torch.randn(weight.shape, generator=generator).to(weight.device)


def trains_layer(lora: LoraSettings, name: str) -> bool:
    """Whether the settings name this layer. `all-linear` names none."""
    return bool(_matching([name], lora.target_modules)) or name.endswith(tuple(lora.modules_to_save or ()))


def differences(model: Any, lora: LoraSettings) -> list[str]:
    """The settings that ask for another adapter than the one that the model has. A default asks for nothing."""
    config = model_utils.adapter_config(model)
    layers = {
        name: layer
        for name, layer in _text_modules(model).items()
        if isinstance(getattr(layer, "base_layer", layer), nn.Linear | Conv1D | nn.Embedding)
    }
    adapted = {name for name, layer in layers.items() if hasattr(layer, "lora_A")}
    matches = {
        "rank": lora.rank == config.r,
        "alpha": lora.alpha == config.lora_alpha,
        "target_modules": set(_matching(layers, lora.target_modules)) == adapted,
        "modules_to_save": set(lora.modules_to_save or ()) == set(config.modules_to_save or ()),
    }
    return [f"lora.{name}" for name in lora.model_dump(exclude_defaults=True) if not matches[name]]


def _expert_targets(model: Any, targets: list[str] | str) -> list[str]:
    """The stacked expert tensors that these targets mean. peft finds them only in some architectures."""
    tensors = list(model_utils.expert_tensors(model))
    if targets == ALL_LINEAR:
        return sorted(set(map(_short_name, tensors)))
    if isinstance(targets, str):
        return _matching(tensors, targets)
    named = {entry for entry in targets if _matching(tensors, [entry])}
    for leaf in map(_leaf, tensors):
        if any(layers <= set(targets) for layers in STACKED_LAYERS.get(leaf, [])):
            named.add(leaf)
    return sorted(named)


def _matching(names: Iterable[str], targets: list[str] | str) -> list[str]:
    """The names that match by peft's rule: a list holds suffixes, and a string is a regex for whole names."""
    if not isinstance(targets, str):
        return [name for name in names if any(f".{name}".endswith(f".{entry}") for entry in targets)]
    try:
        return [name for name in names if re.fullmatch(targets, name)]
    except re.error as error:
        raise UsageError(f"lora.target_modules is no regular expression ({error}). Give a list of names.") from None


def _outside_text(model: Any) -> str | None:
    """A regular expression for a multimodal model's towers and projectors, which no gradient of a text reaches."""
    if not model_utils.is_multimodal(model):
        return None
    inside = (model_utils.text_model(model), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in inside]
    return rf"(?!({'|'.join(map(re.escape, names))})(\.|$)).*"


def _text_modules(model: Any) -> dict[str, nn.Module]:
    """The modules that text goes through, by name, without the parts of any adapter."""
    outside = _outside_text(model)
    return {
        name: module
        for name, module in model.named_modules()
        if not (outside and re.fullmatch(outside, name)) and not re.search(r"\.(base_layer|lora_)", name)
    }


def _short_name(tensor: str) -> str:
    """The shortest suffix of a tensor's name that other layers' weights do not share."""
    return ".".join(tensor.split(".")[-2:]) if _leaf(tensor) == "weight" else _leaf(tensor)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
