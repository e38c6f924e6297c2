"""The engine samples with a twin of the policy: the same classes and weights, in module objects of its own.

So the twin can have other forward functions and another attention, while users' code sees the policy unchanged.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from rlhf.inference import paged_attention
from rlhf.inference.arena import Arena
from rlhf.inference.device_profile import profile_of
from rlhf.inference.fused_layers import fused_forwards, joined_projection
from rlhf.inference.inference_weights import InferenceWeights, plain_layers
from rlhf.inference.paged_attention import Pass, SurveyPass
from rlhf.models import model_utils
from rlhf.models.network import Head, Network
from rlhf.runtime import matmul


@dataclass(frozen=True)
class FastPaths:
    """Each is used only if it passes its parity check."""

    cached: bool = False  # the model's own KV cache. Without either cache, each token runs the whole sequence again
    paged: bool = False  # the paged KV cache, with continuous batching
    projections: bool = False  # see inference_weights.py
    fused: bool = False  # see fused_layers.py
    kernel: bool = False  # see attention_kernel.py
    graphs: bool = False


def inference_weights(
    model: Any, compute: torch.dtype, device: torch.device, fused: bool, room: int
) -> InferenceWeights:
    """For the linear layers of the model's blocks, grouped as they are computed."""
    blocks = model_utils.blocks(model)
    modules = (module for block in blocks for module in block.modules())
    joined = {layer: group for group in map(joined_projection, modules if fused else ()) for layer in group}
    projections = dict.fromkeys(joined.get(layer, (layer,)) for layer in plain_layers(blocks))
    prepacks = not profile_of(device).graphs and matmul.can_prepack(device.type, compute)
    return InferenceWeights(list(projections), model.get_output_embeddings(), compute, prepacks, room)


class InferenceModel:
    """`network` and `head` exist from `load` to `release`. Call `load` within the policy's `for_inference`."""

    network: Network
    head: Head

    def __init__(self, source: Network, compute: torch.dtype, paths: FastPaths, room: int) -> None:
        """Copies of the weights may take `room` bytes."""
        self.source = source
        self.profile = profile_of(source.device)
        self.paths = paths
        if paths.projections:
            self.weights = inference_weights(source.model, compute, source.device, paths.fused, room)
        else:
            self.weights = InferenceWeights([], source.output_layer, compute, prepacks=False, room=0)
        self._arena_bytes: int | None = None
        self._mask: Any = torch.empty(0, 0, 0, 0, device=source.device)
        # Where transformers runs Gemma 2 through SDPA, as 5.17 does, the learner ignores the cap too.
        vars(self._mask)["applies_softcap"] = source.text_config._attn_implementation != "sdpa"
        self.survey = SurveyPass()
        if paths.paged:
            self._survey_attention()

    def load(self) -> None:
        """Take up the policy's weights as they are now. For CUDA graphs, the copies are always at the same offsets."""
        weights = self.weights
        torch.clear_autocast_cache()
        if self.profile.graphs and self._arena_bytes is None:
            self._build()
            self._arena_bytes = weights.kept_bytes
        self.release(keeps_arena=True)
        if self._arena_bytes is not None:
            weights.arena = weights.arena or Arena(self._arena_bytes, self.source.device)
            weights.arena.rewind()
        self._build()

    def release(self, keeps_arena: bool = False) -> None:
        # A fused forward function and its module refer to each other, which would keep the copies until a collection.
        for twin in vars(self).pop("_twins", {}).values():
            vars(twin).pop("forward", None)
        vars(self).pop("head", None)
        vars(self).pop("network", None)
        self._mask.paged = None
        if not keeps_arena:
            self.weights.arena = None

    def addresses(self) -> list[int]:
        """Where a decode step finds the weights."""
        model = self.source.model
        arenas = [self.weights.arena.block] if self.weights.arena else []
        return [tensor.data_ptr() for tensor in chain(arenas, model.parameters(), model.buffers())]

    def hook_ids(self) -> list[int]:
        """Of the hooks that a decode step runs."""
        modules = self.network.model.modules()
        return [id for module in modules for id in chain(module._forward_pre_hooks, module._forward_hooks)]

    def run(self, tokens: Tensor, positions: Tensor, attention: Pass) -> Tensor:
        """[B, T], [B, T] → the hidden states [B, T, H], with paged attention."""
        self._mask.paged = attention
        return self.network.run(input_ids=tokens, position_ids=positions, attention_mask=self._mask, use_cache=False)[0]

    def _build(self) -> None:
        self.weights.kept_bytes = 0
        twins = self._make_twins()
        for projection in self.weights.projections:
            if len(projection) == 1:
                twins[projection[0]].forward = self.weights.project(projection)
        if self.paths.fused:
            layers = {layer.number: layer for layer in self.survey.layers}
            in_text_model = {module: twins[module] for module in model_utils.text_model(self.source.model).modules()}
            for module, forward in fused_forwards(in_text_model, layers, self.weights):
                twins[module].forward = forward
        if self.profile.graphs and self.paths.projections:
            self._cast_trained_experts(twins)
        self.head = self.source.head(self.weights if self.weights.copies_head else None)

    def _cast_trained_experts(self, twins: dict[nn.Module, Any]) -> None:
        """Autocast leaves experts in fp32, in which torch's grouped matmul reads the host and cannot be captured."""
        model = self.source.model
        for path, weight in model_utils.expert_tensors(model).items():
            if weight.requires_grad and weight.dtype != self.weights.compute:
                owner, _, name = path.rpartition(".")
                twins[model.get_submodule(owner)]._parameters[name] = self.weights.keep(weight.to(self.weights.compute))

    def _make_twins(self) -> dict[nn.Module, Any]:
        model = self.source.model
        twins = self._twins = {module: _twin(module) for module in model.modules()}
        text_config = model.config.get_text_config()
        paged_config = copy.copy(text_config)
        vars(paged_config)["_attn_implementation_internal"] = paged_attention.IMPLEMENTATION
        for twin in twins.values():
            twin.training = False
            twin._modules = {name: twins.get(child) for name, child in twin._modules.items()}
            if self.paths.paged and type(vars(twin).get("config")) is type(text_config):
                twin.config = paged_config
        self.network = _twin(self.source)
        self.network.model = twins[model]
        return twins

    def _survey_attention(self) -> None:
        """Raises if the paged cache cannot serve this model, for a cause that a short parity check would miss."""
        source = self.source
        for cause in _obstacles(source):
            raise NotImplementedError(cause)
        self._make_twins()
        tokens = source.tensor([[0]])
        self.run(tokens, tokens, self.survey)
        self.release()
        windows = [getattr(layer, "sliding_window", None) for layer in model_utils.cache_layers(source.model)]
        if [(layer.number, layer.window) for layer in self.survey.layers] != list(enumerate(windows)):
            raise NotImplementedError("its attention is not transformers' standard one")


def _obstacles(network: Network) -> Iterator[str]:
    kinds = set(map(type, model_utils.cache_layers(network.model)))
    if kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
        yield "it has recurrent layers, or a cache of its own"
    if network.longrope_switch:
        yield "with LongRoPE, a row's rotation depends on the other rows"
    for name in model_utils.long_context_settings(network.model):
        if name != "sliding_window":
            yield f"it sets {name}"


def _twin(module: nn.Module) -> Any:
    """A copy that shares the module's weights, and has its own tables of submodules, buffers and hooks."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = value.copy() if name.startswith("_") and isinstance(value, dict) else value
    # The weights are gathered by now, and FSDP2's hooks would only wait on streams, which a CUDA graph cannot hold.
    for hooks in (twin._forward_pre_hooks, twin._forward_hooks):
        for key, hook in list(hooks.items()):
            if str(getattr(hook, "__module__", "")).startswith("torch.distributed"):
                del hooks[key]
    return twin
