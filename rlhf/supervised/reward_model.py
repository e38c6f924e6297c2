"""A pretrained model → one with a single score, ready to train. And its trained weights → a stock model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rlhf.config.supervised import RewardConfig
from rlhf.errors import UsageError
from rlhf.models import model_utils, pretrained, quantisation, saving
from rlhf.models.activation_checkpointing import checkpoint_activations
from rlhf.models.loading import ModelSource, adapter_base, has_checkpoint
from rlhf.models.lora import refuse_bypassed_entries
from rlhf.models.network import fuse_activations
from rlhf.models.placement import place
from rlhf.models.trainable_weights import refuse_idle_settings, set_trainable_weights
from rlhf.optim.optimizer import load_trained_weight
from rlhf.rewards import model_input
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime

BLOCK_SPREAD = 0.02  # BERT's
FINGERPRINT = "rlhf_fingerprint"
CPU = torch.device("cpu")


def reward_source(config: RewardConfig, has_begun: bool = False) -> ModelSource:
    if not isinstance(config.model, str):
        raise UsageError(f"model is a loaded {type(config.model).__name__}. Give its name or folder.")
    if adapter_base(config.model, config.revision) is not None:
        raise UsageError(
            f"'{config.model}' is an adapter. Merge it into its base first, as `rlhf export --merge` does."
        )
    source = ModelSource(config, has_begun=has_begun, auto_class=transformers.AutoModelForSequenceClassification)
    if not has_begun and (config.lora.rank or config.top_layers or config.gradient_checkpointing):
        refuse_idle_settings(source.skeleton().base_model, config, source.is_new_run)
    if (
        source.is_new_run
        and (switch := pretrained.longrope_switch(source.config))
        and (config.max_length or 0) > switch
    ):
        raise UsageError(
            f"Past {switch} tokens (original_max_position_embeddings), this model's LongRoPE would let one answer's "
            f"length change the other's score. Set max_length to {switch} at most."
        )
    return source


def load(source: ModelSource, config: RewardConfig, dtype: torch.dtype, device: torch.device, sharded: bool) -> Any:
    """With its head drawn and its fingerprint in `FINGERPRINT`, and nothing yet chosen for training."""
    model = source.load_base(dtype, device, sharded, new_head=True)
    if not all(weight.is_floating_point() for weight in heads(model).parameters()):
        raise UsageError(f"'{config.model}' cannot be a reward model in 4 bits. Unset load_in_4bit.")
    vars(model)[FINGERPRINT] = model_utils.fingerprint(model)  # while the new weights are zero
    heads(model).float()
    _draw_new_weights(model, config, keeps_head(source, config))
    text_config, tokenizer = model.config.get_text_config(), source.tokenizer
    if getattr(text_config, "pad_token_id", None) is None:  # a decoder scores the last token that is not this
        has_embedding = tokenizer.pad_token_id in range(source.vocabulary_size)
        text_config.pad_token_id = tokenizer.pad_token_id if has_embedding else tokenizer.eos_token_id
    if text_config.pad_token_id is None:
        raise UsageError("The tokenizer has no token to pad with. Give it a pad_token or an eos_token.")
    tokenizer.pad_token_id, tokenizer.padding_side = text_config.pad_token_id, "right"
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = "left"  # only the second is saved
    tokenizer.init_kwargs["padding_side"] = "right"
    limits = (config.max_length or pretrained.longrope_switch(source.config), tokenizer.model_max_length)
    tokenizer.model_max_length = min(filter(None, limits))
    model.config.problem_type = None
    return model


def _draw_new_weights(model: Any, config: RewardConfig, keeps_head: bool) -> None:
    """An encoder's top blocks serve its old task, and on little data do worse than new ones."""
    stack, generator = model_utils.blocks(model), torch.Generator().manual_seed(config.seed)
    keeps_blocks = keeps_head or model_input.is_decoder(model) or config.lora.rank or config.top_layers
    count = (0 if keeps_blocks else len(stack) // 3) if config.new_layers is None else config.new_layers
    if count > len(stack):
        raise UsageError(f"new_layers is {count}, but the model has {len(stack)} blocks. Lower it.")
    in_blocks = {weight for block in stack[len(stack) - count :] for weight in block.parameters()}
    for name, weight in model.named_parameters():
        in_new_head = not keeps_head and pretrained.is_in_head(model, name) and weight.is_floating_point()
        if not (in_new_head or weight in in_blocks or name in vars(model)[pretrained.NEW_WEIGHTS]):
            continue
        if weight.ndim > 1 and weight is not last_layer(model).weight:
            spread = BLOCK_SPREAD if weight in in_blocks else weight.shape[-1] ** -0.5
            weight.data = (torch.randn(weight.shape, generator=generator) * spread).to(weight)
        else:
            weight.data = torch.full_like(weight, weight.ndim == 1 and name.endswith("weight"))  # 1 in a norm


def keeps_head(source: ModelSource, config: RewardConfig) -> bool:
    """An encoder with one output is as often a reranker, whose head is a worse start than none."""
    has_score = source.config.num_labels == 1 and "ForSequenceClassification" in str(source.config.architectures)
    is_decoder = type(source.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    usual = is_decoder or hasattr(source.config, model_input.TRAINED_WITH)
    return has_score and (usual if config.keep_head is None else config.keep_head)


def heads(model: Any) -> nn.ModuleList:
    return nn.ModuleList(part for part in model.children() if part is not model.base_model)


def last_layer(model: Any) -> nn.Linear:
    return [part for part in heads(model).modules() if isinstance(part, nn.Linear) and part.out_features == 1][-1]


def _choose_weights(model: Any, config: RewardConfig) -> None:
    """An adapter goes on the trunk alone, and the head is always trained in full."""
    set_trainable_weights(model.base_model, config, config.seed)
    heads(model).requires_grad_(True)


class Scoring(nn.Module):
    def __init__(self, model: Any, config: RewardConfig, runtime: Runtime) -> None:
        super().__init__()
        self.actor, self.gradient_checkpointing = model, config.gradient_checkpointing
        fuse_activations(model)
        if runtime.device.type == "cpu" and runtime.dtype != torch.float32 and not model_input.is_decoder(model):
            with pretrained.quiet():  # there, the fused kernel's backward pass takes longer than all other products
                model.set_attn_implementation("eager")
        _choose_weights(model, config)
        place(model.base_model, runtime)
        heads(model).to(runtime.device)
        if runtime.sharded:
            sharding.shard_root(self, heads(model), runtime)
        layer = last_layer(model)

        def in_fp32(hidden_states: Tensor) -> Tensor:  # a half-precision score has under three digits
            with torch.autocast(hidden_states.device.type, enabled=False):
                return nn.Linear.forward(layer, hidden_states.float())

        vars(layer)["forward"] = in_fp32
        if config.lora.rank and not has_checkpoint(config):
            with sharding.gathered(self, model), runtime.autocast(), pretrained.quiet():
                refuse_bypassed_entries(model, config.lora)

    def forward(self, inputs: Mapping[str, Any] | None) -> Tensor | None:
        """fp32 [B]. An empty call does nothing but tell FSDP2 which module is the root."""
        if inputs is None:
            return None
        with checkpoint_activations(model_utils.blocks(self.actor) if self.gradient_checkpointing else []):
            return self.actor(**inputs).logits[:, 0].float()


def save(
    config: RewardConfig, weights: Mapping[str, sharding.Rows], fingerprint: str, offset: float, folder: Path
) -> None:
    """`weights` are the trained ones. Any adapter is merged in fp32, so that stock transformers needs nothing else.

    `offset` is what has yet to be taken off each score, if the head has no bias to hold it.
    """
    source = reward_source(config, has_begun=True)
    model = load(source, config, torch.float32, CPU, False)
    if vars(model)[FINGERPRINT] != fingerprint:
        raise UsageError(f"'{config.model}' is not the model that this run started from. Give that one with --model.")
    model = quantisation.dequantised(model)
    _choose_weights(model, config)
    for name, weight in model.named_parameters("actor"):
        if weight.requires_grad:
            load_trained_weight(weight, name, weights)
    if config.lora.rank:
        _merge_adapter(model.base_model)
    of_reading = {"layout": config.layout, "separator": config.separator, "offset": offset}
    of_template = config.model_dump(include={"system_prompt", "chat_template_kwargs"}, exclude_defaults=True)
    setattr(model.config, model_input.TRAINED_WITH, of_reading | of_template)
    with pretrained.quiet():
        model.save_pretrained(folder)
    saving.save_preprocessing(model, source, folder)


def _merge_adapter(trunk: Any) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    # Inner layers come first: a mixture's experts have one wrapper around another, for each of their tensors.
    for name, layer in reversed(list(trunk.named_modules())):
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
            trunk.set_submodule(name, layer.get_base_layer())
        elif isinstance(layer, ModulesToSaveWrapper):
            trunk.set_submodule(name, layer.modules_to_save[layer.active_adapters[0]])
