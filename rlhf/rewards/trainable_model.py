"""Turns a pretrained model into a reward model that is ready to train, and saves it for stock transformers."""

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
from rlhf.models.patching import patched_forwards
from rlhf.models.placement import place
from rlhf.models.trainable_weights import load_trained_weight, refuse_ineffective_settings, set_trainable_weights
from rlhf.rewards import model_input
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime

BLOCK_INIT_STD = 0.02  # BERT's initializer_range
THUMB_OFFSET = "thumb_offset"  # in `TRAINED_WITH`: a score plus this is the log-odds of a thumb up


def reward_source(config: RewardConfig, has_begun: bool = False) -> ModelSource:
    if not isinstance(config.model, str):
        raise UsageError(f"model is a loaded {type(config.model).__name__}. Give its name or folder.")
    if adapter_base(config.model, config.revision) is not None:
        raise UsageError(
            f"'{config.model}' is an adapter. Merge it into its base first, as `rlhf export --merge` does."
        )
    source = ModelSource(config, has_begun=has_begun, auto_class=transformers.AutoModelForSequenceClassification)
    if not has_begun and (config.lora.rank or config.top_layers or config.gradient_checkpointing):
        refuse_ineffective_settings(source.skeleton().base_model, config, source.is_new_run)
    switch = pretrained.longrope_switch(source.config)
    if source.is_new_run and switch and (config.max_length or 0) > switch:
        raise UsageError(
            f"Past {switch} tokens (original_max_position_embeddings), this model's LongRoPE would let one answer's "
            f"length change the other's score. Set max_length to {switch} at most."
        )
    return source


def load(
    source: ModelSource, config: RewardConfig, dtype: torch.dtype, device: torch.device, sharded: bool
) -> tuple[Any, str]:
    """The model, with its new weights initialised and nothing yet marked for training, and its fingerprint."""
    model = source.load_base(dtype, device, sharded, new_head=True)
    if not all(weight.is_floating_point() for weight in heads(model).parameters()):
        raise UsageError(f"'{config.model}' cannot be a reward model in 4 bits. Unset load_in_4bit.")
    fingerprint = model_utils.fingerprint(model)  # taken while the new weights are zero, so the seed does not change it
    heads(model).float()
    _init_new_weights(model, config, keeps_head(source, config))
    set_padding_and_truncation(model, source, config)
    model.config.problem_type = None
    return model, fingerprint


def set_padding_and_truncation(model: Any, source: ModelSource, config: RewardConfig) -> None:
    """In the model's config, and in the source's tokenizer."""
    text_config = model.config.get_text_config()
    tokenizer = source.tokenizer
    if getattr(text_config, "pad_token_id", None) is None:  # a decoder scores the last token that is not padding
        has_embedding = tokenizer.pad_token_id in range(source.vocabulary_size)
        text_config.pad_token_id = tokenizer.pad_token_id if has_embedding else tokenizer.eos_token_id
    if text_config.pad_token_id is None:
        raise UsageError("The tokenizer has no token to pad with. Give it a pad_token or an eos_token.")
    tokenizer.pad_token_id = text_config.pad_token_id
    # A tokenizer saves its `init_kwargs`, and not these attributes.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = "left"
    limits = (config.max_length or pretrained.longrope_switch(source.config), tokenizer.model_max_length)
    tokenizer.model_max_length = min(filter(None, limits))


def _init_new_weights(model: Any, config: RewardConfig, keeps_head: bool) -> None:
    """Initialise the head, and an encoder's top blocks: those serve its old task, and on little data do worse."""
    blocks = model_utils.blocks(model)
    generator = torch.Generator().manual_seed(config.seed)
    count = config.new_layers
    if count is None:
        keeps_blocks = keeps_head or model_input.is_decoder(model) or config.lora.rank or config.top_layers
        count = 0 if keeps_blocks else len(blocks) // 3
    if count > len(blocks):
        raise UsageError(f"new_layers is {count}, but the model has {len(blocks)} blocks. Lower it.")
    in_blocks = {weight for block in blocks[len(blocks) - count :] for weight in block.parameters()}
    for name, weight in model.named_parameters():
        in_new_head = not keeps_head and pretrained.is_in_head(model, name) and weight.is_floating_point()
        if not (in_new_head or weight in in_blocks or name in vars(model)[pretrained.NEW_WEIGHTS]):
            continue
        if weight.ndim > 1 and weight is not last_layer(model).weight:
            std = BLOCK_INIT_STD if weight in in_blocks else weight.shape[-1] ** -0.5
            weight.data = (torch.randn(weight.shape, generator=generator) * std).to(weight)
        else:
            weight.data = torch.full_like(weight, weight.ndim == 1 and name.endswith("weight"))  # a norm's scale is 1


def keeps_head(source: ModelSource, config: RewardConfig) -> bool:
    """Whether to train on from the model's own score head.

    By default an encoder's is not kept: it is as often a reranker's, which is a worse start than a new one.
    """
    has_score = source.config.num_labels == 1 and "ForSequenceClassification" in str(source.config.architectures)
    is_decoder = type(source.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    by_default = is_decoder or hasattr(source.config, model_input.TRAINED_WITH)
    return has_score and (by_default if config.keep_head is None else config.keep_head)


def heads(model: Any) -> nn.ModuleList:
    return nn.ModuleList(part for part in model.children() if part is not model.base_model)


def last_layer(model: Any) -> nn.Linear:
    return [part for part in heads(model).modules() if isinstance(part, nn.Linear) and part.out_features == 1][-1]


def set_trainable(model: Any, config: RewardConfig) -> None:
    """An adapter goes on the trunk alone, and the head is always trained in full."""
    set_trainable_weights(model.base_model, config, config.seed)
    heads(model).requires_grad_(True)


class RewardModel(nn.Module):
    """Prepares a loaded model for training, and is the root module for FSDP."""

    def __init__(self, model: Any, config: RewardConfig, runtime: Runtime) -> None:
        super().__init__()
        self.actor = model
        self.gradient_checkpointing = config.gradient_checkpointing
        fuse_activations(model)
        if runtime.device.type == "cpu" and runtime.dtype != torch.float32 and not model_input.is_decoder(model):
            with pretrained.quiet():  # there, fused attention's backward pass takes longer than all the matmuls
                model.set_attn_implementation("eager")
        set_trainable(model, config)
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

    def forward(self, inputs: Mapping[str, Any] | None, skips_last_layer: bool = False) -> Tensor | None:
        """fp32 [B]: the scores, or [B, H]: what the last layer makes them of.

        A call with None only tells FSDP2 which module is the root.
        """
        if inputs is None:
            return None
        if skips_last_layer:  # a decoder picks its last token only after that layer
            with patched_forwards({last_layer(self.actor): Tensor.float}):
                return self.actor(**inputs).logits
        with checkpoint_activations(model_utils.blocks(self.actor) if self.gradient_checkpointing else []):
            return self.actor(**inputs).logits[:, 0].float()


def save(
    config: RewardConfig,
    weights: Mapping[str, sharding.Rows],
    fingerprint: str,
    offsets: Mapping[str, float],
    folder: Path,
) -> None:
    """`weights` are the trained ones. Any adapter is merged in fp32, so that stock transformers needs nothing else.

    `offsets` are the task's state. The one `outside` has yet to be taken off each score, for want of a bias.
    """
    source = reward_source(config, has_begun=True)
    model, loaded_fingerprint = load(source, config, torch.float32, torch.device("cpu"), False)
    if loaded_fingerprint != fingerprint:
        raise UsageError(f"'{config.model}' is not the model that this run started from. Give that one with --model.")
    model = quantisation.dequantised(model)
    set_trainable(model, config)
    for name, weight in model.named_parameters("actor"):
        if weight.requires_grad:
            load_trained_weight(weight, name, weights)
    if config.lora.rank:
        _merge_adapter(model.base_model)
    trained_with = {"layout": config.layout, "separator": config.separator, "offset": offsets["outside"]}
    trained_with[THUMB_OFFSET] = offsets["in_bias"] + offsets["outside"]
    trained_with |= config.model_dump(
        include={"system_prompt", "chat_template_kwargs", "length_bias"}, exclude_defaults=True
    )
    setattr(model.config, model_input.TRAINED_WITH, trained_with)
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
