"""Which examples each step of a supervised run trains on."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rlhf.config.supervised import SupervisedConfig
from rlhf.data.prompts import Prompts
from rlhf.errors import UsageError
from rlhf.utils.seeding import Stream, generator


class Schedule:
    """An epoch is as many draws as there are examples. `start` is the iteration after which the first epoch begins."""

    def __init__(
        self,
        examples: Sequence[Any],
        rows: Prompts,
        groups: Callable[[Sequence[Any]], Sequence[int]],
        config: SupervisedConfig,
        start: int,
    ) -> None:
        self.start = start
        self.size = len(examples)
        self.batch_size = min(config.batch_size, self.size)
        self.steps = math.ceil(round(config.epochs * self.size / self.batch_size, 6))  # no step from a rounding error
        self._rows = rows
        self._groups = groups
        self._seed = config.seed
        self._sets: dict[str, list[Any]] = {name: [] for name in rows.parts}
        for example in examples:
            self._sets[rows.set_of(example.row)].append(example)
        if empty := [name for name, own in self._sets.items() if not own]:
            raise UsageError(f"No row of the set '{empty[0]}' is left to train on. Remove the set, or mend its rows.")
        self._epoch_order = lru_cache(2 * len(self._sets))(self._shuffle)  # a batch may span two epochs

    def batch(self, iteration: int) -> list[Any]:
        examples = []
        for name, number in self._rows.interleaved(self._seen(iteration - 1), self.batch_size):
            epoch, index = divmod(number, len(self._sets[name]))
            examples.append(self._sets[name][self._epoch_order(name, epoch)[index]])
        return examples

    def epoch(self, iteration: int) -> float:
        return self._seen(iteration) / self.size

    def ends_an_epoch(self, iteration: int) -> bool:
        return self._seen(iteration) % self.size < self.batch_size

    def _seen(self, iteration: int) -> int:
        return (iteration - self.start) * self.batch_size

    def _shuffle(self, name: str, epoch: int) -> np.ndarray:
        """The indices of a set's examples, with the groups in random order, and each group's members too."""
        rng = generator(self._seed, Stream.PROMPT_ORDER, epoch)
        _, groups = np.unique(self._groups(self._sets[name]), return_inverse=True)
        return np.lexsort((rng.permutation(len(groups)), rng.permutation(len(groups))[groups]))
