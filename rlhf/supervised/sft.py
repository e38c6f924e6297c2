"""The task of `rlhf sft`, whose loss is the mean negative log-likelihood of the assistant's tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.batch import Batch
from rlhf.config.supervised import SftConfig
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import UsageError
from rlhf.evaluation.statistics import estimate
from rlhf.metrics.summary import Metrics
from rlhf.models import model_utils, pretrained, saving, stop_tokens
from rlhf.models.loading import ModelSource
from rlhf.models.log_probs import action_log_probs
from rlhf.models.lora import refuse_bypassed_entries
from rlhf.models.network import Network, fuse_activations
from rlhf.models.parity_checks import probe_tokens, verified_network
from rlhf.models.placement import place
from rlhf.models.policy import causal_network
from rlhf.models.router_loss import RouterLoss
from rlhf.models.trainable_weights import check_tuning, set_trainable_weights
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime
from rlhf.supervised.demonstrations import Demonstration, encode_demonstrations
from rlhf.supervised.task import PassUnit, Task


class SftModel(nn.Module):
    """The root module for FSDP."""

    def __init__(self, actor: Network, gradient_checkpointing: bool) -> None:
        super().__init__()
        self.actor = actor
        self.gradient_checkpointing = gradient_checkpointing

    def forward(self, batch: Batch | None) -> tuple[Tensor, Tensor] | None:
        """Two tensors [N], over the trained tokens: the negative log-probs, and a mixture's router losses.

        A call with None only tells FSDP2 which module is the root.
        """
        if batch is None:
            return None
        hidden_states, router_losses = self.actor.hidden_states_and_router_losses(batch, self.gradient_checkpointing)
        return -action_log_probs(self.actor, hidden_states, batch.actions, 1, False)[0], router_losses


class Sft(Task):
    config: SftConfig
    module: SftModel

    def __init__(self, config: SftConfig, runtime: Runtime) -> None:
        super().__init__(config, ModelSource(config), runtime)
        self.encoder = PromptEncoder(self.tokenizer, config)
        self.answer_column = Labels(config.answer_column).answer
        end = self.encoder.end_of_answer_id()
        if end is None:
            raise UsageError("The tokenizer has no token that ends an answer. Give it an eos_token.")
        if end >= self.source.vocabulary_size:
            raise UsageError(
                f"An answer ends with {self.tokenizer.decode([end])!r}, for which the model has no embedding. "
                "Give the model's own tokenizer."
            )
        self.stop_ids = [end]
        closing = self.encoder.closing_id()
        self.fingerprinted_stop_ids = [self.tokenizer.eos_token_id if closing is None else closing]
        if self.source.is_new_run:
            self.encoder.refuse_unused_options()
        check_tuning(self.source)

    def prepare(self, training: Prompts, held_out: Prompts) -> tuple[list[Any], list[Any]]:
        config = self.config
        source = self.source
        runtime = self.runtime
        limit = min(filter(None, [config.max_length, source.context_length]), default=None)
        examples = encode_demonstrations(training, self.answer_column, self.encoder, limit, "data")
        held_out_examples = encode_demonstrations(
            held_out, self.answer_column, self.encoder, limit, "the held-out data"
        )
        for example in examples + held_out_examples:
            for text in example.texts:
                pretrained.refuse_unknown_tokens(text.tokens, self.tokenizer, source.vocabulary_size, example.origin)
        self._add_stop_id(training, examples)

        self.model = model = source.load(runtime.dtype, runtime.device, runtime.sharded)
        if source.is_new_run:
            all_stop_ids = {*self.stop_ids, *source.stop_ids()}
            stop_tokens.refuse_unreachable(model, config, self.tokenizer, self.stop_ids, all_stop_ids)
        self.fingerprint = model_utils.fingerprint(model)
        fuse_activations(model)
        set_trainable_weights(model, config, config.seed)
        self.module = SftModel(causal_network(model), config.gradient_checkpointing)
        place(model, runtime)
        if runtime.sharded:
            sharding.shard_root(self.module, nn.Module(), runtime)
        with sharding.gathered(self.module, self.module.actor), torch.no_grad(), runtime.autocast(), pretrained.quiet():
            probe = probe_tokens(source)
            network = self.module.actor = verified_network(model, probe)
            network.router_loss = RouterLoss.of(network.model, probe)
            if source.is_new_run:
                refuse_bypassed_entries(network.model, config.lora)
        return examples, held_out_examples

    def _add_stop_id(self, rows: Prompts, examples: Sequence[Demonstration]) -> None:
        """Stop also at the token that ends a tool call, or a pre-rendered prompt's answer, if the data teaches it."""
        encoder = self.encoder
        end = encoder.renderer.syntax.end_of_call.stop if encoder.chat else encoder.end_of_turn(rows[0].content)
        if not end:
            return
        id = encoder.marker_id(end)
        if id not in self.stop_ids and any(id in text.tokens for example in examples for text in example.texts):
            self.stop_ids = [*self.stop_ids, id]

    def units(self, examples: Sequence[Demonstration]) -> list[PassUnit]:
        return [
            PassUnit(text, len(text.tokens), 1, sum(text.is_action)) for example in examples for text in example.texts
        ]

    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        losses, router_losses = self._losses(units)
        return (losses + router_losses).sum(), losses.sum()[None]

    def _losses(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        texts = (unit.content for unit in units)
        episodes = [Episode(EpisodeId(), 0, 0, text.tokens.tolist(), list(map(bool, text.is_action))) for text in texts]
        with self.runtime.autocast():
            return self.module(Batch.of(episodes).select(range(len(units)), self.runtime.device))

    def evaluate(self, examples: Sequence[Demonstration]) -> Metrics:
        def token_losses(units: list[PassUnit]) -> list[list[float]]:
            return [part.tolist() for part in self._losses(units)[0].cpu().split([unit.loss_terms for unit in units])]

        losses = list(chain(*self.measure(self.units(examples), token_losses)))
        clusters = []  # for each trained token
        for example in examples:
            clusters += [example.cluster] * sum(sum(text.is_action) for text in example.texts)
        return estimate("loss", losses, clusters) | {"tokens": len(clusters), "prompts": len(set(clusters))}

    def writer(self) -> Callable[[Path], None]:
        return partial(saving.save, self.model, self.source, saving.gather_weights(self.model), self.stop_ids)
