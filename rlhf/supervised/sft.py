"""Supervised tuning: the mean negative log-likelihood of the assistant's tokens."""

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
from rlhf.supervised.demonstrations import Demonstration, encode_all
from rlhf.supervised.task import PassUnit, Task


class SftModel(nn.Module):
    def __init__(self, actor: Network, gradient_checkpointing: bool) -> None:
        super().__init__()
        self.actor, self.gradient_checkpointing = actor, gradient_checkpointing

    def forward(self, batch: Batch | None) -> tuple[Tensor, Tensor] | None:
        """Each is [N]: an action's negative log-prob, and the router's loss.

        An empty call does nothing but tell FSDP2 which module is the root.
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
        if (end := self.encoder.end_of_answer_id()) is None:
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
            self.encoder.refuse_idle_options()
        check_tuning(self.source)

    def prepare(self, training: Prompts, held_out: Prompts) -> tuple[list[Any], list[Any]]:
        config, source, runtime = self.config, self.source, self.runtime
        limit = min(filter(None, [config.max_length, source.context_length]), default=None)
        options = Labels(config.answer_column).answer, self.encoder, limit
        examples = encode_all(training, *options, "data"), encode_all(held_out, *options, "the held-out data")
        for example in chain(*examples):
            for text in example.texts:
                pretrained.refuse_unknown_tokens(text.tokens, self.tokenizer, source.vocabulary_size, example.origin)
        self.stop_ids = list(dict.fromkeys([*self.stop_ids, *self._other_stop_ids(training, examples[0])]))

        self.model = model = source.load(runtime.dtype, runtime.device, runtime.sharded)
        if source.is_new_run:
            ends = {*self.stop_ids, *source.stop_ids()}
            stop_tokens.refuse_unreachable(model, config, self.tokenizer, self.stop_ids, ends)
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
        return examples

    def _other_stop_ids(self, rows: Prompts, examples: Sequence[Demonstration]) -> list[int]:
        """The token that ends a tool call, or an answer to a prompt that came rendered, if any text teaches it."""
        encoder = self.encoder
        end = encoder.renderer.syntax.end_of_call.stop if encoder.chat else encoder.end_of_turn(rows[0].content)
        ids = [encoder.marker_id(end)] if end else []
        return [id for id in ids if any(id in text.tokens for example in examples for text in example.texts)]

    def units(self, examples: Sequence[Demonstration]) -> list[PassUnit]:
        return [
            PassUnit(text, 1, len(text.tokens), sum(text.is_action)) for example in examples for text in example.texts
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
        def by_unit(units: list[PassUnit]) -> list[list[float]]:
            return [own.tolist() for own in self._losses(units)[0].cpu().split([unit.items for unit in units])]

        losses = self.measure(self.units(examples), by_unit)
        of_texts = [example.cluster for example in examples for _ in example.texts]
        clusters = [cluster for cluster, own in zip(of_texts, losses, strict=True) for _ in own]
        figures = estimate("loss", [loss for own in losses for loss in own], clusters)
        return figures | {"tokens": len(clusters), "prompts": len(set(clusters))}

    def writer(self) -> Callable[[Path], None]:
        return partial(saving.save, self.model, self.source, saving.gather_weights(self.model), self.stop_ids)
