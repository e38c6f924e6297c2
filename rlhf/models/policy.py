"""The policy is a language model on its device, ready for inference. trainable_policy.py adds the training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.batch import Batch
from rlhf.episode import Episode
from rlhf.errors import UsageError
from rlhf.models import model_utils, pretrained
from rlhf.models.loading import ModelSource
from rlhf.models.network import Backbone, Network, fuse_activations
from rlhf.models.parity_checks import probe_tokens, verified_network
from rlhf.runtime.budgets import MicroBatchSize
from rlhf.runtime.processes import Runtime
from rlhf.utils.row_splitting import MicroBatches

Planner = Callable[[Batch, int, range], MicroBatches]  # takes a batch, a budget of tokens, and rows


class Policy:
    def __init__(self, source: ModelSource, micro_batch_tokens: int | None, runtime: Runtime) -> None:
        self.runtime = runtime
        self.tokenizer = source.tokenizer
        self.micro_batch = MicroBatchSize(micro_batch_tokens, runtime.device.type)
        self.probe = probe_tokens(source)
        self.model: Any = self._load(source)
        with self.for_inference(), pretrained.quiet():
            self.network = verified_network(self.model, self.probe)

    def _load(self, source: ModelSource) -> Any:
        model = source.load(self.runtime.dtype, self.runtime.device)
        self.fingerprint = model_utils.fingerprint(model)
        fuse_activations(model)
        causal_network(model)
        return nn.Module.to(model, self.runtime.device).eval()  # transformers' own `to` refuses some quantised models

    @contextmanager
    def for_inference(self) -> Iterator[None]:
        """Collective on entry: gather any sharded weights. Inside, each rank may run any number of no-grad passes."""
        with torch.no_grad(), self.runtime.autocast():
            yield

    def micro_batches(self, episodes: Sequence[Episode], plan: Planner) -> Iterator[tuple[list[int], Batch]]:
        """Yield each micro-batch's indices among the episodes, and its batch on the device.

        Every episode needs an action.
        """
        if episodes:
            batch = Batch.of(episodes)
            for rows in plan(batch, self.micro_batch.tokens, range(len(episodes))):
                yield rows, batch.select(rows, self.runtime.device)

    def hidden_states(self, episodes: Sequence[Episode], backbone: Backbone) -> list[Tensor]:
        """For each episode, [A, H]: the backbone's hidden state before each action."""

        def run() -> list[Tensor]:
            by_row: dict[int, Tensor] = {}
            for rows, batch in self.micro_batches(episodes, backbone.micro_batches):
                states = backbone.action_hidden_states(batch)
                by_row |= zip(rows, states.split(batch.mask.sum(1).tolist()), strict=True)
            return [by_row[row] for row in range(len(episodes))]

        return self.micro_batch.shrinking(run)


def causal_network(model: Any) -> Network:
    network = Network(model)
    if network.output_layer is None:
        raise UsageError(
            f"The model, a {type(model).__name__}, has no output layer. Load it with AutoModelForCausalLM."
        )
    return network
