"""A causal language model in two halves: tokens → features, and features → logits.

Features are what the output layer reads. Keeping the halves apart lets logits be made only for actions, a chunk at a
time. N is positions, H the width of the features, and V the vocabulary.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from rlhf.batch import Batch, micro_batches, packed_batches, split_at_length
from rlhf.models import model_utils, pretrained
from rlhf.models.activation_checkpointing import checkpoint_activations
from rlhf.models.centred_head import centred
from rlhf.models.fused_lora import fused_adapters
from rlhf.models.packing import Packing
from rlhf.models.router_loss import RouterLoss
from rlhf.runtime import matmul

Head = Callable[[Tensor], Tensor]  # features [N, H] → fp32 logits [N, V], up to a constant in each row


class Backbone(nn.Module):
    """The first half. It is all that a separate critic needs."""

    # The fast paths of `action_hidden_states`, each off until it is proved exact.
    packs = False
    fuses_adapters = False
    router_loss: RouterLoss | None = None  # set at start-up, if the model asks for one and is trained

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model_utils.unwrapped(model)
        # Rows on either side of this length never share a pass.
        self.longrope_switch = pretrained.longrope_switch(self.model.config)
        # transformers has renamed this argument, and old versions silently ignore the new name.
        accepted = inspect.signature(self.model.base_model.forward).parameters
        self.cache_name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")

    @property
    def device(self) -> torch.device:
        return self.model.device

    def run(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Features [B, T, H], and the cache."""
        hidden_states, output = self._forward(**inputs)
        return hidden_states, output.get(self.cache_name)

    def _forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        output = self.model.base_model(**inputs, return_dict=True)
        return output.last_hidden_state, output

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """[B, T] padded on the right → [B, T, H]. No token sees what follows it, so none needs masking."""
        return self.run(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)[0]

    def action_hidden_states(self, batch: Batch, gradient_checkpointing: bool = False) -> Tensor:
        """[N, H]: the state in which each action was taken, which is the position before it."""
        return self.hidden_states_and_router_losses(batch, gradient_checkpointing)[0]

    def hidden_states_and_router_losses(self, batch: Batch, gradient_checkpointing: bool) -> tuple[Tensor, Tensor]:
        """`action_hidden_states`, and [N]: for each action its row's router loss, or zero if none is trained."""
        router_loss = self.router_loss if torch.is_grad_enabled() else None
        # No action needs the last token to be read. But it counts for the router's loss, and for LongRoPE's switch.
        inputs, places = self._inputs(batch, whole_rows=bool(router_loss or self.longrope_switch))
        adapters = fused_adapters(self.model) if self.fuses_adapters else {}
        with (
            model_utils.overridden(adapters),
            checkpoint_activations(model_utils.blocks(self.model) if gradient_checkpointing else []),
        ):
            hidden_states, output = self._forward(**inputs, use_cache=False)
        rows = torch.arange(len(batch), device=batch.mask.device)[:, None].expand_as(batch.mask)[batch.mask]
        hidden_states = hidden_states.flatten(0, 1).index_select(0, places[rows, batch.positions[batch.mask] - 1])
        if router_loss is None:
            return hidden_states, torch.zeros(len(rows), device=rows.device)
        own_places = [own[:length] for own, length in zip(places, batch.lengths.tolist(), strict=True)]
        return hidden_states, router_loss.of_rows(output.router_logits, own_places)[rows]

    def _inputs(self, batch: Batch, whole_rows: bool) -> tuple[dict[str, Tensor], Tensor]:
        """For one pass. And [B, T]: where each token that it reads is among its flattened outputs."""
        if self.packs:
            packing = self.packing(batch.unpadded_tokens() if whole_rows else batch.input_tokens())
            return packing.inputs(), packing.places
        tokens = batch.tokens if whole_rows else batch.tokens[:, :-1]
        places = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, places

    def packing(self, rows: Sequence[Sequence[int]]) -> Packing:
        return Packing(rows, self.device, getattr(self.model.config.get_text_config(), "num_key_value_heads", None))

    def micro_batches(self, batch: Batch, budget: int, rows: Iterable[int]) -> list[list[int]]:
        """These rows, for `action_hidden_states`."""
        lengths = batch.lengths.tolist()
        if self.packs:
            plan = partial(packed_batches, batch.input_tokens(), batch.groups.tolist(), budget)
        else:
            plan = partial(micro_batches, lengths, budget)
        return [own for side in split_at_length(lengths, rows, self.longrope_switch) for own in plan(side)]


class Network(Backbone):
    """The fast path, which calls the trunk and the output layer itself."""

    chunkable = True
    typical_hidden_state: Tensor | None = None  # [H], set at start-up

    @property
    def output_layer(self) -> Any:
        return self.model.get_output_embeddings()

    @property
    def vocabulary_size(self) -> int:
        return self.model.config.get_text_config().vocab_size

    def head(self, copied: bool = False) -> Head:
        """Good until the weights change. Make it once for many calls. A copy is faster on a few rows."""
        project = layer = self.output_layer
        # The faster forms read the weights and never call the layer, so they would skip what a user has added to it.
        is_bare = type(layer) is nn.Linear and not (
            layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
        )
        if is_bare and torch.is_autocast_enabled(self.device.type):
            project = centred(layer, self.typical_hidden_state, keeps_level=bool(self._cap))
        elif is_bare and copied:
            project = matmul.prepacked_linear(layer.weight, layer.bias, torch.float32)
        elif is_bare:
            project = partial(matmul.linear, weight=layer.weight, bias=layer.bias)
        return lambda hidden_states: self.finish(project(hidden_states).float())

    def finish(self, logits: Tensor) -> Tensor:
        """What models do after their output layer: Cohere multiplies, Granite divides, and Gemma caps."""
        config = self.model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        if cap := self._cap:
            logits = cap * torch.tanh(logits / cap)
        return logits

    @property
    def _cap(self) -> float | None:
        return getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)


class PlainNetwork(Network):
    """For any other model. Both halves are the model's own forward pass, read or fed at its output layer."""

    chunkable = False  # each call of its head runs the blocks, and sharded blocks must run equally often everywhere

    def _forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        seen: list[Tensor] = []

        def read(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, -1:]

        with self.output_layer.register_forward_pre_hook(read):
            output = self.model(**inputs, return_dict=True)
        return seen[0], output

    def head(self, copied: bool = False) -> Head:
        def logits(hidden_states: Tensor) -> Tensor:
            token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            with self.output_layer.register_forward_pre_hook(lambda *_: hidden_states[None]):
                return self.model(input_ids=token, attention_mask=token + 1, use_cache=False).logits[0].float()

        return logits


def fuse_activations(model: nn.Module) -> None:
    """GPT-2's GELU is written as eight operations. torch has the same formula as one."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU("tanh"))
