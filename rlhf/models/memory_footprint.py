"""A token's cost in bytes is estimated from the shapes of a model's blocks. docs/scaling.md explains the terms."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from rlhf.models import model_utils
from rlhf.models.log_probs import CHUNKS_ON_A_GPU


@dataclass(frozen=True)
class MemoryFootprint:
    depth: int
    width: int  # H
    mlp_width: int  # M: the outputs of a block's widening layers, a gate included
    cache_width: int  # keys and values, in one block
    vocabulary: int
    size: int  # bytes in a number that a matmul returns

    @classmethod
    def of(cls, model: Any, compute: torch.dtype) -> Self:
        config = model.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # as in Gemma 4. The last block is taken for all
            config = config.per_layer_config[config.num_hidden_layers - 1]
        blocks = model_utils.blocks(model)
        width = getattr(config, "hidden_size", None) or model.get_input_embeddings().weight.shape[-1]
        heads = getattr(config, "num_attention_heads", None) or 1
        head_width = getattr(config, "head_dim", None) or width // heads
        cache_width = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_width
        # GPT-2's family and DistilBERT name it otherwise, and leave it unset for 4 H.
        names = ("intermediate_size", "n_inner", "ffn_dim", "hidden_dim")
        inner = next((size for name in names if isinstance(size := getattr(config, name, None), int)), 4 * width)
        if active_experts := getattr(config, "num_experts_per_tok", None):
            shared = getattr(config, "shared_expert_intermediate_size", None) or 0
            inner = active_experts * (getattr(config, "moe_intermediate_size", None) or inner) + shared
        gated = any("gate" in name or "w3" in name for block in blocks[-1:] for name, _ in block.named_modules())
        mlp_width = 2 * inner if gated else inner
        return cls(len(blocks) or 1, width, mlp_width, cache_width, config.vocab_size, compute.itemsize)

    @property
    def temporary_activations(self) -> int:
        """A token's temporary activations inside a block, in a forward pass without gradients."""
        return 4 * 4 * self.width + 2 * self.size * self.mlp_width

    @property
    def saved(self) -> int:
        """A token's activations that one block saves for the backward pass. Its norms work in fp32."""
        return 4 * 4 * self.width + self.size * (6 * self.width + 2 * self.mlp_width)

    def trained_token(self, checkpoints_activations: bool) -> int:
        """A token of a micro-batch in the update on a GPU, with its share of a chunk of logits."""
        saved = self.depth * 4 * self.width + self.saved if checkpoints_activations else self.depth * self.saved
        return saved + self.temporary_activations + 3 * 4 * self.vocabulary // CHUNKS_ON_A_GPU

    @property
    def cached(self) -> int:
        """A token's keys and values in the paged KV cache."""
        return self.depth * self.cache_width * self.size

    @property
    def logits(self) -> int:
        """A row's logits in a decode step, and the tensors of that size that are made from them."""
        return 4 * 4 * self.vocabulary

    def row_in_a_wave(self, context: int, new_tokens: int) -> int:
        """A row of the fallback sampler: its part of transformers' KV cache, its prefill, and its logits."""
        # One block's cache is copied to lengthen it. Rotary keys come out in fp32.
        cache = (self.depth + 1) * self.cache_width * (self.size + 4) // 2 * (context + new_tokens)
        return cache + context * self.temporary_activations + self.logits
