"""The policy is a language model on its device, ready for inference. trainable_policy.py adds the training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlhf.batch import Batch
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import UsageError
from rlhf.models import model_utils, pretrained
from rlhf.models.loading import ModelSource
from rlhf.models.network import Backbone, Network, fuse_activations
from rlhf.models.parity_checks import probe_tokens, verified_network
from rlhf.runtime import memory
from rlhf.runtime.budgets import MicroBatchSize
from rlhf.runtime.processes import Runtime
from rlhf.utils.isolation import isolated
from rlhf.utils.row_splitting import MicroBatches

Item = TypeVar("Item")
Planner = Callable[[Batch, int, range], MicroBatches]  # takes a batch, a budget of tokens, and rows


class Policy:
    by_block = False  # whether `for_inference` leaves the blocks sharded, which makes every forward pass collective

    def __init__(self, source: ModelSource, micro_batch_tokens: int | None, runtime: Runtime) -> None:
        self.runtime = runtime
        self.tokenizer = source.tokenizer
        self.micro_batch = MicroBatchSize(micro_batch_tokens, runtime.device.type)
        self.context_length = source.context_length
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
        """Collective on entry: gather any sharded weights. Unless `by_block`, a rank may then run any passes."""
        with torch.no_grad(), self.runtime.autocast():
            yield

    def run_passes(self, work: Callable[[], Item]) -> Item:
        """Collective: run work that goes through `micro_batches`, within `for_inference`."""
        guarded = isolated(self.model)(work)
        if self.by_block:  # it calls collectives, so it can be neither cancelled nor repeated
            return guarded()
        return self.runtime.attempt_locally(memory.advice("reference")(partial(self.micro_batch.shrinking, guarded)))

    def micro_batches(
        self, episodes: Sequence[Episode], plan: Planner, forward: Callable[[Batch], object]
    ) -> Iterator[tuple[list[int], Batch]]:
        """Yield each micro-batch's indices among the episodes, and its batch on the device.

        Every episode needs an action. `forward` is the pass that the caller runs on each batch. With `by_block`, a rank
        that has fewer micro-batches than another runs it on fillers too, so that it joins FSDP2's collectives.
        """
        runtime = self.runtime
        filler = Episode(EpisodeId(), 0, 0, self.probe[:3], [False, True, True])
        batch = Batch.of(episodes or [filler])
        planned = plan(batch, self.micro_batch.tokens, range(len(episodes))) if episodes else []
        passes = max(runtime.gather(lambda: len(planned))) if self.by_block else len(planned)
        for _, rows in zip_longest(range(passes), planned):
            if self.by_block:
                runtime.stop_if_asked()
            if rows is None:
                forward(Batch.of([filler]).select([0], runtime.device))
            else:
                yield rows, batch.select(rows, runtime.device)

    def hidden_states(self, episodes: Sequence[Episode], backbone: Backbone) -> list[Tensor]:
        """Collective: for each of this rank's episodes, [A, H]: the backbone's hidden state before each action."""

        def run() -> list[Tensor]:
            by_row: dict[int, Tensor] = {}
            for rows, batch in self.micro_batches(episodes, backbone.micro_batches, backbone.action_hidden_states):
                states = backbone.action_hidden_states(batch)
                by_row |= zip(rows, states.split(batch.mask.sum(1).tolist()), strict=True)
            return [by_row[row] for row in range(len(episodes))]

        return self.run_passes(run)


def causal_network(model: Any) -> Network:
    network = Network(model)
    if network.output_layer is None:
        raise UsageError(
            f"The model, a {type(model).__name__}, has no output layer. Load it with AutoModelForCausalLM."
        )
    return network
