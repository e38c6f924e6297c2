"""What `sft`, `dpo` and `kto` share: a language model, and the log-probs of the answers' tokens under it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from rlhf.batch import Batch
from rlhf.config.supervised import LanguageModelConfig
from rlhf.data.prompts import Prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import UsageError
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
from rlhf.session.samples import Sample
from rlhf.supervised.answers import AnswerSampler
from rlhf.supervised.demonstrations import TokenSequence
from rlhf.supervised.task import PassUnit, Task


class LanguageModel(nn.Module):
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


class LanguageModelTask(Task):
    config: LanguageModelConfig
    module: LanguageModel

    def __init__(self, config: LanguageModelConfig, runtime: Runtime) -> None:
        super().__init__(config, ModelSource(config), runtime)
        self.encoder = PromptEncoder(self.tokenizer, config)
        self.max_tokens = min(filter(None, [config.max_length, self.source.context_length]), default=None)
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

    def note_rows(self, training: Prompts, held_out: Prompts, trained: Sequence[TokenSequence]) -> None:
        """`encode` ends with this. `trained` is what `training` has become."""
        self._held_out = held_out
        self._add_stop_id(training, trained)

    def in_pieces(self, text: TokenSequence) -> list[tuple[str, bool]]:
        runs = groupby(zip(text.tokens, text.is_action, strict=True), lambda pair: bool(pair[1]))
        return [(self.tokenizer.decode([token for token, _ in run]), is_trained) for is_trained, run in runs]

    def load(self) -> None:
        config = self.config
        source = self.source
        runtime = self.runtime
        self.model = model = source.load(runtime.dtype, runtime.device, runtime.sharded)
        if source.is_new_run:
            all_stop_ids = {*self.stop_ids, *source.stop_ids()}
            stop_tokens.refuse_unreachable(model, config, self.tokenizer, self.stop_ids, all_stop_ids)
        self.fingerprint = model_utils.fingerprint(model)
        fuse_activations(model)
        set_trainable_weights(model, config, config.seed)
        self.module = LanguageModel(causal_network(model), config.gradient_checkpointing)
        place(model, runtime)
        if runtime.sharded:
            sharding.shard_root(self.module, nn.Module(), runtime)
        with sharding.gathered(self.module, self.module.actor), torch.no_grad(), runtime.autocast(), pretrained.quiet():
            probe = probe_tokens(source)
            network = self.module.actor = verified_network(model, probe)
            network.router_loss = RouterLoss.of(network.model, probe)
            if source.is_new_run:
                refuse_bypassed_entries(network.model, config.lora)

    def refuse_unknown_tokens(self, texts: Sequence[TokenSequence], origin: str) -> None:
        for text in texts:
            pretrained.refuse_unknown_tokens(text.tokens, self.tokenizer, self.source.vocabulary_size, origin)

    def _add_stop_id(self, rows: Prompts, texts: Sequence[TokenSequence]) -> None:
        """Stop also at the token that ends a tool call, or a pre-rendered prompt's answer, if the data teaches it."""
        encoder = self.encoder
        end = encoder.renderer.syntax.end_of_call.stop if encoder.chat else encoder.end_of_turn(rows[0].content)
        if not end:
            return
        id = encoder.marker_id(end)
        if id not in self.stop_ids and any(id in text.tokens for text in texts):
            self.stop_ids = [*self.stop_ids, id]

    def in_step(self, units: Sequence[PassUnit]) -> AbstractContextManager[None]:
        return self.module.actor.in_one_step(self.runtime.sharded)

    def token_losses(
        self, texts: Sequence[TokenSequence], module: LanguageModel | None = None
    ) -> tuple[Tensor, Tensor]:
        """`LanguageModel.forward` on these sequences. A shared beginning is read once, if the model packs."""
        episodes = [Episode(EpisodeId(), 0, 0, text.tokens.tolist(), list(map(bool, text.is_action))) for text in texts]
        with self.runtime.autocast():
            return (module or self.module)(Batch.of(episodes).select(range(len(texts)), self.runtime.device))

    def samples(self, is_first: bool, is_last: bool) -> list[Sample]:
        if not self.config.evaluation.shown_prompts or not (is_first or is_last):
            return []
        sampler = AnswerSampler(self.config, self.source, self.encoder, self.stop_ids, self.runtime)
        with sharding.gathered(self.module, self.module.actor):
            return sampler.sample(self.module.actor, self._held_out)

    def writer(self) -> Callable[[Path], None]:
        return partial(saving.save, self.model, self.source, saving.gather_weights(self.model), self.stop_ids)
