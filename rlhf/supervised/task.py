"""`Task` is what the supervised loop needs from a kind of training: its examples, its loss and its metrics."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.config.supervised import SupervisedConfig
from rlhf.data.prompts import Prompts
from rlhf.metrics.summary import Metrics
from rlhf.models import pretrained
from rlhf.models.loading import ModelSource
from rlhf.models.trainable_weights import default_learning_rate
from rlhf.optim.gradient_accumulation import MicroBatches
from rlhf.runtime import memory, sharding
from rlhf.runtime.budgets import MicroBatchSize
from rlhf.runtime.processes import Runtime
from rlhf.session.samples import Sample
from rlhf.utils.row_splitting import balanced_shares, micro_batches, split_at_length


class PassUnit(NamedTuple):
    """Sequences that must go through the model in the same micro-batch, such as both answers of a pair."""

    content: Any
    length: int  # the tokens of its longest sequence
    sequences: int = 1
    loss_terms: int = 1  # the tokens or comparisons that its loss sums over


class Task(ABC):
    """An example is a row once it is tokenised, and has that row's index as `row`. `load` sets the next three."""

    module: nn.Module  # holds every trained weight, under `actor`, and is called for each forward pass
    model: Any
    fingerprint: str  # of the starting weights
    reference_fingerprint = ""  # of a `reference_model`
    state_is_of_the_data = False  # and not of the weights. A branch that changes anything then computes its own
    stop_ids: Sequence[int] = ()
    fingerprinted_stop_ids: Sequence[int] = ()  # the other stop tokens follow from the chat template

    def __init__(self, config: SupervisedConfig, source: ModelSource, runtime: Runtime) -> None:
        self.config = config
        self.source = source
        self.runtime = runtime
        self.tokenizer = source.tokenizer
        self.micro_batch = MicroBatchSize(config.micro_batch_tokens, runtime.device.type)

    @abstractmethod
    def encode(self, training: Prompts, held_out: Prompts) -> tuple[list[Any], list[Any]]:
        """The training examples and the held-out ones. It needs no weights, so a bad row is refused at once."""

    @abstractmethod
    def load(self) -> None:
        """Collective: load the model."""

    @abstractmethod
    def texts_of(self, example: Any) -> list[list[tuple[str, bool]]]:
        """For `rlhf check`: each sequence as the model reads it, in pieces, with whether each is in the loss."""

    def default_learning_rate(self) -> float:
        return default_learning_rate(self.source, self.config, from_rewards=False)

    def begin(self, *data_sets: Sequence[Any]) -> None:  # noqa: B027
        """Collective: do what must precede any step on these examples. A resume loads the state first."""

    def groups(self, examples: Sequence[Any]) -> Sequence[int]:
        """A group number for each example. A group stays together when the data is shuffled."""
        return range(len(examples))

    @abstractmethod
    def units(self, examples: Sequence[Any]) -> list[PassUnit]: ...

    def in_step(self, units: Sequence[PassUnit]) -> AbstractContextManager[None]:
        """Collective: wraps the calls of `loss` for one optimiser step, whose whole batch is `units`."""
        return nullcontext()

    @abstractmethod
    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        """The micro-batch's summed loss (a scalar), and [M]: the sums of the values that `step_metrics` reports."""

    def step_metrics(self, means: Sequence[float]) -> Metrics:
        """`means` are the sums from `loss`, divided by the batch's number of loss terms."""
        return {"loss": means[0]}

    @abstractmethod
    def outputs(self, examples: Sequence[Any]) -> list[Any]:
        """Collective: for each held-out example, what `metrics` needs of the model."""

    @abstractmethod
    def metrics(self, examples: Sequence[Any], outputs: Sequence[Any]) -> Metrics:
        """Of all or some of the held-out examples, without the prefix `eval/`."""

    def samples(self, is_first: bool, is_last: bool) -> list[Sample]:
        """Collective: the texts to log with the evaluation that has just run."""
        return []

    def conclude(self, examples: Sequence[Any]) -> Metrics:
        """Collective: make any change to the weights that follows the last step, either whole or not at all."""
        return {}

    def warnings(self, metrics: Metrics) -> dict[str, str]:
        """Warnings about the last evaluation's metrics, by topic."""
        return {}

    @abstractmethod
    def writer(self) -> Callable[[Path], None]:
        """Collective: gather the weights, and return a function with which the main process saves the model."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass

    def micro_batches(self, units: Sequence[PassUnit]) -> MicroBatches:
        """This rank's, as indices into `units`. None mixes lengths from both sides of LongRoPE's switch."""
        lengths = [unit.length for unit in units]
        sequences = [unit.sequences for unit in units]
        shards = balanced_shares(np.multiply(lengths, sequences).tolist(), range(len(units)), self.runtime.world_size)
        sides = split_at_length(lengths, shards[self.runtime.rank], pretrained.longrope_switch(self.source.config))
        return [rows for side in sides for rows in micro_batches(lengths, self.micro_batch.tokens, side, sequences)]

    def measure(self, units: Sequence[PassUnit], forward: Callable[[list[PassUnit]], Sequence[Any]]) -> list[Any]:
        """Collective: run `forward` on each micro-batch without gradients, and return its result for every unit."""

        @torch.no_grad()
        def local_results() -> dict[int, Any]:
            results: dict[int, Any] = {}
            for rows in self.micro_batches(units):
                results |= zip(rows, forward([units[row] for row in rows]), strict=True)
            return results

        with sharding.gathered(self.module, self.module.get_submodule("actor")):
            work = memory.advice("update")(lambda: self.micro_batch.shrinking(local_results))
            results = ChainMap(*self.runtime.attempt(work))
        return [results[row] for row in range(len(units))]
