"""A causal language model is run in two halves: tokens → hidden states, and hidden states → logits.

The hidden states are what the output layer reads. Keeping the halves apart lets logits be computed only for actions, a
chunk at a time. N is positions, H the hidden size, and V the vocabulary.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from rlhf.batch import Batch
from rlhf.models import model_utils, pretrained
from rlhf.models.activation_checkpointing import checkpoint_activations
from rlhf.models.centred_head import WeightStore, centred
from rlhf.models.fused_lora import fused_adapters
from rlhf.models.packing import Packing
from rlhf.models.patching import Patch, patched, patched_forwards
from rlhf.models.router_loss import RouterLoss
from rlhf.runtime import matmul
from rlhf.utils.row_splitting import MicroBatches, micro_batches, packed_batches, split_at_length

Head = Callable[[Tensor], Tensor]  # hidden states [N, H] → fp32 logits [N, V], up to a constant in each row


class Backbone(nn.Module):
    """The first half: tokens → hidden states. It is all that a separate critic needs."""

    # The fast paths of `action_hidden_states`, each off until it passes its parity check.
    packs = False
    fuses_adapters = False
    router_loss: RouterLoss | None = None  # set at start-up, if the model asks for one and is trained

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model_utils.unwrapped(model)
        self.text_config = self.model.config.get_text_config()
        self.vocabulary_size: int = self.text_config.vocab_size
        # Rows on either side of this length never share a forward pass.
        self.longrope_switch = pretrained.longrope_switch(self.model.config)
        # transformers has renamed this argument, and old versions silently ignore the new name.
        accepted = inspect.signature(self.model.base_model.forward).parameters
        self.cache_name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")

    @property
    def device(self) -> torch.device:
        return self.model.device

    def tensor(self, values: Sequence[Any]) -> Tensor:
        """Token ids or indices, on the model's device."""
        return torch.tensor(values, device=self.device)

    def run(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Returns the hidden states [B, T, H] and the KV cache."""
        hidden_states, output = self._forward(**inputs)
        return hidden_states, output.get(self.cache_name)

    def _forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        output = self.model.base_model(**inputs, return_dict=True)
        return output.last_hidden_state, output

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """[B, T] padded on the right → [B, T, H]. No token sees what follows it, so none needs masking."""
        return self.run(**model_utils.unpadded_inputs(tokens), use_cache=False)[0]

    def action_hidden_states(self, batch: Batch, gradient_checkpointing: bool = False) -> Tensor:
        """[N, H]: the hidden state from which each action was predicted, which is at the position before it."""
        return self.hidden_states_and_router_losses(batch, gradient_checkpointing)[0]

    def hidden_states_and_router_losses(self, batch: Batch, gradient_checkpointing: bool) -> tuple[Tensor, Tensor]:
        """`action_hidden_states`, and [N]: for each action its row's router loss, or zero if none is trained."""
        router_loss = self.router_loss if torch.is_grad_enabled() else None
        # No action depends on the last token. But that token counts for the router loss, and for LongRoPE's switch.
        reads_last_token = router_loss or self.longrope_switch
        # `places` [B, T] is the index of each token in the model's flattened output.
        if self.packs:
            packing = self.packing(batch.unpadded_tokens() if reads_last_token else batch.input_tokens())
            inputs = packing.inputs()
            places = packing.places
        else:
            tokens = batch.tokens if reads_last_token else batch.tokens[:, :-1]
            inputs = model_utils.unpadded_inputs(tokens)
            places = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
        adapters = fused_adapters(self.model) if self.fuses_adapters else {}
        blocks = model_utils.blocks(self.model) if gradient_checkpointing else []
        with patched_forwards(adapters), checkpoint_activations(blocks):
            hidden_states, output = self._forward(**inputs, use_cache=False)
        rows, columns = batch.mask.nonzero(as_tuple=True)
        hidden_states = hidden_states.flatten(0, 1).index_select(0, places[rows, batch.positions[rows, columns] - 1])
        if router_loss is None:
            return hidden_states, torch.zeros(len(rows), device=rows.device)
        unpadded_places = [row[:length] for row, length in zip(places, batch.lengths.tolist(), strict=True)]
        return hidden_states, router_loss.of_rows(output.router_logits, unpadded_places)[rows]

    def packing(self, rows: Sequence[Sequence[int]]) -> Packing:
        return Packing(rows, self.device, getattr(self.text_config, "num_key_value_heads", None))

    def micro_batches(self, batch: Batch, budget: int, rows: Iterable[int]) -> MicroBatches:
        """Split these rows into micro-batches for `action_hidden_states`, within a budget of tokens."""
        lengths = batch.lengths.tolist()
        if self.packs:
            plan = partial(packed_batches, batch.input_tokens(), batch.groups.tolist(), budget)
        else:
            plan = partial(micro_batches, lengths, budget)
        return [
            micro_batch for side in split_at_length(lengths, rows, self.longrope_switch) for micro_batch in plan(side)
        ]


class Network(Backbone):
    """Both halves. This is the fast path, which calls the backbone and the output layer itself."""

    chunkable = True
    typical_hidden_state: Tensor  # [H], for the centred head. The parity checks set it

    @property
    def output_layer(self) -> Any:
        return self.model.get_output_embeddings()

    def head(self, store: WeightStore | None = None) -> Head:
        """The second half, valid until the weights change. Make it once for many calls.

        With a `store` it runs on copies of the weights that are kept there, and has no gradient.
        """
        project = layer = self.output_layer
        is_bare = type(layer) is nn.Linear and model_utils.is_unhooked(layer)
        if is_bare and torch.is_autocast_enabled(self.device.type):
            project = centred(layer, self.typical_hidden_state, bool(self._softcap), store)
        elif is_bare and store:
            project = store.linear(layer.weight, layer.bias)
        elif is_bare:
            project = partial(matmul.linear, weight=layer.weight, bias=layer.bias)
        return lambda hidden_states: self.finish(project(hidden_states).float())

    def in_one_step(self, is_sharded: bool) -> AbstractContextManager[None]:
        """Wraps the micro-batches of an optimiser step, between which no weight changes. They then share one head."""
        patches = [Patch(vars(self), "head", cache(self.head))]
        embedding = self.model.get_input_embeddings()
        is_tied = isinstance(embedding, nn.Embedding) and embedding.weight is getattr(self.output_layer, "weight", None)
        # The output layer's gradient is dense anyway, and the embedding's few rows are added to it in place. On a GPU
        # that sum would not be deterministic.
        if is_tied and self.device.type == "cpu" and not is_sharded:
            patches.append(Patch(vars(embedding), "sparse", True))
        return patched(*patches)

    def finish(self, logits: Tensor) -> Tensor:
        """Apply what models do after their output layer: Cohere multiplies, Granite divides, and Gemma soft-caps."""
        config = self.text_config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        if cap := self._softcap:
            logits = cap * torch.tanh(logits / cap)
        return logits

    @property
    def _softcap(self) -> float | None:
        return getattr(self.text_config, "final_logit_softcapping", None)


class PlainNetwork(Network):
    """The fallback for any other model. Both halves run its own forward pass, with a hook on its output layer."""

    chunkable = False  # each call of its head runs the blocks, and sharded blocks must run equally often on each rank

    def _forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        captured: list[Tensor] = []

        def capture(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:, -1:]

        with self.output_layer.register_forward_pre_hook(capture):
            output = self.model(**inputs, return_dict=True)
        return captured[0], output

    def head(self, store: WeightStore | None = None) -> Head:
        def logits(hidden_states: Tensor) -> Tensor:
            token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            with self.output_layer.register_forward_pre_hook(lambda *_: hidden_states[None]):
                return self.model(**model_utils.unpadded_inputs(token), use_cache=False).logits[0].float()

        return logits


def fuse_activations(model: nn.Module) -> None:
    """Replace GPT-2's GELU, which is written as eight operations, by torch's single one with the same formula."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU("tanh"))
