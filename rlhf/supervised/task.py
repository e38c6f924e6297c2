"""What the loop asks of supervised tuning, and of a reward model's training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.batch import balanced_shares, micro_batches, split_at_length
from rlhf.config.supervised import SupervisedConfig
from rlhf.data.prompts import Prompts
from rlhf.metrics.summary import Metrics
from rlhf.models import pretrained
from rlhf.models.loading import ModelSource
from rlhf.models.trainable_weights import default_learning_rate
from rlhf.optim.gradient_accumulation import MicroBatches
from rlhf.runtime import memory, sharding
from rlhf.runtime.processes import Runtime


class PassUnit(NamedTuple):
    """What must go through the model in one pass."""

    content: Any
    texts: int
    width: int  # the tokens of its longest text
    items: int  # that its loss is a sum over


class Task(ABC):
    """An example is what `prepare` makes of a row."""

    module: nn.Module  # holds every trained weight, under `actor`, and is called for each pass
    model: Any
    fingerprint: str
    stop_ids: Sequence[int] = ()
    fingerprinted_stop_ids: Sequence[int] = ()  # any other follows from the template

    def __init__(self, config: SupervisedConfig, source: ModelSource, runtime: Runtime) -> None:
        self.config, self.source, self.runtime, self.tokenizer = config, source, runtime, source.tokenizer

    @abstractmethod
    def prepare(self, training: Prompts, held_out: Prompts) -> tuple[list[Any], list[Any]]:
        """Collective: load the model, and make the examples of both."""

    def default_learning_rate(self) -> float:
        return default_learning_rate(self.source, self.config, from_rewards=False)

    def groups(self, examples: Sequence[Any]) -> Sequence[int]:
        """For each example a number. Those of one number stay together when the data is shuffled."""
        return range(len(examples))

    @abstractmethod
    def units(self, examples: Sequence[Any]) -> list[PassUnit]: ...

    @abstractmethod
    def loss(self, units: Sequence[PassUnit]) -> tuple[Tensor, Tensor]:
        """Summed over the items, and the sums of some figures."""

    def step_metrics(self, means: Sequence[float]) -> Metrics:
        """From the means of those figures over a batch's items."""
        return {"loss": means[0]}

    @abstractmethod
    def evaluate(self, examples: Sequence[Any]) -> Metrics:
        """Collective."""

    def conclude(self, examples: Sequence[Any]) -> Metrics:
        """Collective: any change to the weights that follows the last step. It is made whole, or not at all."""
        return {}

    def verdicts(self, figures: Metrics) -> dict[str, str]:
        """Warnings about the last evaluation, by topic."""
        return {}

    @abstractmethod
    def writer(self) -> Callable[[Path], None]:
        """Collective: a function with which the main process saves the model."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass

    def plans(self, units: Sequence[PassUnit]) -> list[MicroBatches]:
        widths, heights = [unit.width for unit in units], [unit.texts for unit in units]
        shares = balanced_shares(np.multiply(widths, heights).tolist(), range(len(units)), self.runtime.world_size)
        budget = self.runtime.tokens_per_micro_batch(self.config.micro_batch_tokens)
        switch = pretrained.longrope_switch(self.source.config)
        return [
            [
                rows
                for side in split_at_length(widths, share, switch)
                for rows in micro_batches(widths, budget, side, heights)
            ]
            for share in shares
        ]

    def measure(self, units: Sequence[PassUnit], work: Callable[[list[PassUnit]], Sequence[Any]]) -> list[Any]:
        """Collective. `work` has a result for each unit of a micro-batch. Returns them for all, in their order."""

        def own_results() -> dict[int, Any]:
            found: dict[int, Any] = {}
            with torch.no_grad(), memory.advice("update"):
                for rows in self.plans(units)[self.runtime.rank]:
                    found |= zip(rows, work([units[row] for row in rows]), strict=True)
            return found

        with sharding.gathered(self.module, self.module.get_submodule("actor")):
            results = {row: found for share in self.runtime.attempt(own_results) for row, found in share.items()}
        return [results[row] for row in range(len(units))]
