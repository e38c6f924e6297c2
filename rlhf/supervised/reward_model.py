"""A pretrained model → one with a single score, ready to train. And its trained weights → a stock model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rlhf import anatomy, pretrained
from rlhf.errors import UsageError
from rlhf.policy.loading import ModelSource, load_model
from rlhf.policy.network import fuse_activations
from rlhf.policy.placement import place
from rlhf.policy.recomputing import recomputed
from rlhf.policy.tuning import choose_weights
from rlhf.rewards import reading
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime
from rlhf.supervised.settings import RewardConfig

RIDGE = 1e-3  # of the features' mean variance
FINGERPRINT = "rlhf_fingerprint"
CPU = torch.device("cpu")


def reward_source(config: RewardConfig) -> ModelSource:
    if not isinstance(config.model, str):
        raise UsageError(f"model is a loaded {type(config.model).__name__}. Give its name or folder.")
    source = ModelSource(config)
    if source.has_adapter:
        raise UsageError(
            f"'{config.model}' is an adapter. Merge it into its base first, as `rlhf export --merge` does."
        )
    return source


def load(source: ModelSource, config: RewardConfig, dtype: torch.dtype, device: torch.device, sharded: bool) -> Any:
    """With its head drawn and its fingerprint in `FINGERPRINT`, and nothing yet chosen for training."""
    auto_class = transformers.AutoModelForSequenceClassification
    model = load_model(auto_class, source.base, "model", source.config, config, dtype, device, sharded, new_head=True)
    if not all(weight.is_floating_point() for weight in heads(model).parameters()):
        raise UsageError(f"'{config.model}' cannot be a reward model in 4 bits. Unset load_in_4bit.")
    vars(model)[FINGERPRINT] = anatomy.fingerprint(model)  # while the new weights are zero
    heads(model).float()
    generator = torch.Generator().manual_seed(config.seed)
    for name in vars(model)[pretrained.NEW_WEIGHTS]:
        weight = model.get_parameter(name)
        if weight.ndim > 1 and weight is not last_layer(model).weight:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5)
        elif weight.ndim == 1 and name.endswith("weight"):  # of a norm
            weight.data.fill_(1)
    text_config, tokenizer = model.config.get_text_config(), source.tokenizer
    if getattr(text_config, "pad_token_id", None) is None:  # a decoder scores the last token that is not this
        text_config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if text_config.pad_token_id is None:
        raise UsageError("The tokenizer has no token to pad with. Give it a pad_token or an eos_token.")
    tokenizer.pad_token_id, tokenizer.padding_side = text_config.pad_token_id, "right"
    tokenizer.model_max_length = min(config.max_length or tokenizer.model_max_length, tokenizer.model_max_length)
    model.config.problem_type = None
    return model


def heads(model: Any) -> nn.ModuleList:
    return nn.ModuleList(part for part in model.children() if part is not model.base_model)


def last_layer(model: Any) -> nn.Linear:
    return [part for part in heads(model).modules() if isinstance(part, nn.Linear) and part.out_features == 1][-1]


def _choose_weights(model: Any, config: RewardConfig) -> None:
    """An adapter goes on the trunk alone, and the head is always trained in full."""
    choose_weights(model.base_model, config, config.seed)
    heads(model).requires_grad_(True)


class Scoring(nn.Module):
    def __init__(self, model: Any, config: RewardConfig, runtime: Runtime) -> None:
        super().__init__()
        self.actor, self.recomputes = model, config.gradient_checkpointing
        fuse_activations(model)
        if runtime.device.type == "cpu" and runtime.dtype != torch.float32 and not reading.is_decoder(model):
            with pretrained.quiet():  # there, the fused kernel's backward pass takes longer than all other products
                model.set_attn_implementation("eager")
        _choose_weights(model, config)
        place(model.base_model, runtime)
        heads(model).to(runtime.device)
        if runtime.sharded:
            sharding.shard_root(self, heads(model), runtime)
        layer = last_layer(model)

        def in_fp32(features: Tensor) -> Tensor:  # a half-precision score has under three digits
            with torch.autocast(features.device.type, enabled=False):
                return nn.Linear.forward(layer, features.float())

        vars(layer)["forward"] = in_fp32

    def forward(self, inputs: Mapping[str, Any] | None) -> Tensor | None:
        """fp32 [B]. An empty call does nothing but tell FSDP2 which module is the root."""
        if inputs is None:
            return None
        with recomputed(anatomy.blocks(self.actor) if self.recomputes and torch.is_grad_enabled() else []):
            return self.actor(**inputs).logits[:, 0].float()

    @contextmanager
    def showing_features(self) -> Iterator[None]:
        """Inside, the model's `logits` are [B, H]: what the last layer reads, pooled as the model pools its score."""
        with last_layer(self.actor).register_forward_hook(lambda _, inputs, __: inputs[0].float()):
            yield


@torch.no_grad()
def centre(layer: nn.Linear, features: Tensor) -> float:
    """Make the mean score of these [N, H] zero, and return what it was.

    A decoder's head has no bias. The direction in which its features are closest to constant takes that part.
    """
    features, weight = features.double(), layer.weight[0].cpu().double()
    mean = features.mean(0)
    offset = float(mean @ weight) + (0.0 if layer.bias is None else float(layer.bias))
    if layer.bias is not None:
        layer.bias.sub_(offset)
        return offset
    covariance = (features - mean).T @ (features - mean) / len(features)
    ridge = RIDGE * covariance.diagonal().mean() + 1e-12
    steadiest = torch.linalg.solve(covariance + ridge * torch.eye(len(mean)), mean)
    layer.weight.copy_(weight - offset * steadiest / (steadiest @ mean))
    return offset


def save(config: RewardConfig, weights: Mapping[str, sharding.Rows], fingerprint: str, folder: Path) -> None:
    """`weights` are the trained ones. Any adapter is merged in fp32, so that stock transformers needs nothing else."""
    source = reward_source(config)
    model = load(source, config, torch.float32, CPU, False)
    if vars(model)[FINGERPRINT] != fingerprint:
        raise UsageError(f"'{config.model}' is not the model that this run started from. Give that one with --model.")
    if source.quantised:
        with pretrained.quiet():
            model = model.dequantize(dtype=torch.float32)
    _choose_weights(model, config)
    for name, weight in model.named_parameters("actor"):
        if weight.requires_grad:
            sharding.fill(weight, weights[name])
    if config.lora.rank:
        _merge_adapter(model.base_model)
    setattr(model.config, reading.TRAINED_WITH, {"layout": config.layout, "separator": config.separator})
    with pretrained.quiet():
        model.save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)


def _merge_adapter(trunk: Any) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    for name, layer in list(trunk.named_modules()):
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
            trunk.set_submodule(name, layer.get_base_layer())
        elif isinstance(layer, ModulesToSaveWrapper):
            trunk.set_submodule(name, layer.modules_to_save[layer.active_adapters[0]])
