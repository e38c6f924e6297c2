"""The attention, MLP and norm of Llama's family, with joined projections and few operations.

They are chosen by class, because a near relative can differ by less than a parity check in bf16 would notice.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.inference.inference_weights import InferenceWeights, Projection, is_plain_layer
from rlhf.inference.paged_attention import Layer
from rlhf.models import model_utils
from rlhf.models.patching import Forward

GEMMAS = ("Gemma", "Gemma2", "Gemma3")  # their norms multiply by 1 + weight, and keep their input's dtype
PRE_NORM_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")  # their blocks hold nothing but these parts
FAMILIES = (*PRE_NORM_FAMILIES, *GEMMAS, "Mixtral", "Qwen2Moe", "Qwen3Moe", "Granite")
WITHOUT_A_NORM_KERNEL = ("cpu",)  # device types


def _is_a(module: nn.Module, kind: str, families: tuple[str, ...] = FAMILIES) -> bool:
    own_class = type(module)
    is_stock = own_class.__module__.startswith("transformers.models.") and "forward" not in vars(module)
    return is_stock and own_class.__name__ in [family + kind for family in families]


def joined_projection(module: Any) -> Projection:
    """The layers that the fused form of this attention or MLP computes as one. Empty if it has no fused form."""
    if _is_a(module, "Attention"):
        layers: Projection = (module.q_proj, module.k_proj, module.v_proj)
    elif _is_a(module, "MLP"):
        layers = (module.gate_proj, module.up_proj)
    else:
        return ()
    return layers if all(map(is_plain_layer, layers)) else ()


def fused_forwards(
    twins: dict[nn.Module, Any], layers: dict[int, Layer], weights: InferenceWeights
) -> Iterator[tuple[nn.Module, Forward]]:
    """The fused form of each module that has one, innermost first. Each calls its submodules through their twins."""
    for module, twin in reversed(twins.items()):
        if projection := joined_projection(module):
            project = weights.project(projection)
            if _is_a(module, "MLP"):
                yield module, _mlp(twin, project)
            else:
                yield module, _attention(twin, project, layers[twin.layer_idx])
        elif _is_a(module, "DecoderLayer", PRE_NORM_FAMILIES):
            yield module, _block(twin)
        elif _is_a(module, "RMSNorm") and model_utils.is_unhooked(module):
            yield module, _rms_norm(module, weights)


def _direct(module: nn.Module) -> Forward:
    """A CPU pays for each call of a module, whose only use here is to run hooks."""
    return module if module._forward_hooks or module._forward_pre_hooks else module.forward


def _block(module: Any) -> Forward:
    parts = (module.input_layernorm, module.self_attn, module.post_attention_layernorm, module.mlp)
    first_norm, attention, second_norm, mlp = map(_direct, parts)

    def forward(hidden_states: Tensor, **inputs: Any) -> Tensor:
        hidden_states = hidden_states + attention(hidden_states=first_norm(hidden_states), **inputs)[0]
        return hidden_states + mlp(second_norm(hidden_states))

    return forward


def _mlp(module: Any, project: Forward) -> Forward:
    activation = _direct(module.act_fn)
    down = _direct(module.down_proj)

    def forward(hidden_states: Tensor) -> Tensor:
        gate, value = project(hidden_states).chunk(2, dim=-1)
        return down(activation(gate).mul_(value))

    return forward


def _attention(module: Any, project: Forward, layer: Layer) -> Forward:
    width = module.head_dim
    norms = (_direct(module.q_norm), _direct(module.k_norm)) if hasattr(module, "q_norm") else None
    project_out = _direct(module.o_proj)

    def forward(
        hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Any, **_: Any
    ) -> tuple[Tensor, None]:
        paged = attention_mask.paged
        if position_embeddings not in paged.memo:
            cos, sin = (part.reshape(-1, 1, width) for part in position_embeddings)
            paged.memo[position_embeddings] = cos, torch.cat([-sin[..., : width // 2], sin[..., width // 2 :]], dim=-1)
        cos, signed_sin = paged.memo[position_embeddings]
        heads = project(hidden_states).view(len(cos), -1, width)  # the queries, then the keys, then the values
        query_heads = heads.shape[1] - 2 * layer.key_heads
        rotated = unrotated = heads[:, : -layer.key_heads]
        if norms:
            unrotated = torch.cat([norms[0](rotated[:, :query_heads]), norms[1](rotated[:, query_heads:])], dim=1)
        # Two products and a sum round as the model's own rotation does. Written in place, it leaves the keys next to
        # the values, as the cache wants them.
        unrotated = unrotated.to(torch.promote_types(unrotated.dtype, cos.dtype))
        torch.add(unrotated * cos, unrotated.roll(width // 2, -1).mul_(signed_sin), out=rotated)
        attended = paged.attend(layer, heads[:, :query_heads], heads[:, query_heads:].flatten(1))
        return project_out(attended.view(*hidden_states.shape[:-1], -1)), None

    return forward


def _rms_norm(module: Any, weights: InferenceWeights) -> Forward:
    is_gemma = _is_a(module, "RMSNorm", GEMMAS)
    epsilon = module.eps if is_gemma else module.variance_epsilon
    gain = weights.keep(1 + module.weight.float()) if is_gemma else module.weight
    width = len(gain)

    def own_dtype(inputs: Tensor) -> torch.dtype:
        return inputs.dtype if is_gemma else torch.promote_types(inputs.dtype, gain.dtype)

    def in_one_kernel(inputs: Tensor) -> Tensor:
        dtype = torch.promote_types(inputs.dtype, gain.dtype)
        with torch.autocast(inputs.device.type, enabled=False):  # the kernel needs no casts to fp32
            return F.rms_norm(inputs.to(dtype), (width,), gain.to(dtype), epsilon).to(own_dtype(inputs))

    if gain.device.type not in WITHOUT_A_NORM_KERNEL:
        return in_one_kernel
    # On a CPU, torch's RMSNorm is six to eight operations. With n = ‖x‖, x / √(n²/H + ε) = √H x / hypot(n, √(Hε)).
    scaled_gain = weights.keep(gain.float() * math.sqrt(width))
    floor = weights.keep(scaled_gain.new_full([1], math.sqrt(width * epsilon)))

    def in_four_operations(inputs: Tensor) -> Tensor:
        size = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32).hypot_(floor)
        return (inputs / size).mul_(scaled_gain).to(own_dtype(inputs))

    return in_four_operations
