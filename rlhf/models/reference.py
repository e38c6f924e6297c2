"""The reference seam: the model from which the KL is measured. It takes token ids, and gives their log-probs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rlhf.batch import Batch
from rlhf.models import model_utils
from rlhf.models.log_probs import distribution, gather_log_probs
from rlhf.models.network import Head, Network
from rlhf.models.patching import Patch, patched, weight_patches, written_when_gathered
from rlhf.runtime import sharding
from rlhf.runtime.disk_offload import DiskOffload
from rlhf.utils.row_splitting import MicroBatches, micro_batches

Storage = Literal["memory", "disk"]  # for a reference that training needs, and one that only evaluation does


class ReferenceChunk(NamedTuple):
    """The reference's scores for n consecutive actions."""

    log_probs: Tensor  # [n]
    distributions: Tensor | None = None  # [n, V]. With them the KL is exact, and otherwise it is estimated
    top_tokens: Tensor | None = None  # [n, K]: a teacher's likeliest tokens
    top_log_probs: Tensor | None = None  # [n, K]


class Reference(ABC):
    def loaded(self, policy_head: Head) -> AbstractContextManager[None]:
        """Wraps any calls of `score`, within the policy's `for_inference`. Entering it may be collective."""
        return nullcontext()

    def micro_batches(self, batch: Batch, budget: int, rows: range) -> MicroBatches:
        """Which of these rows to score together, within a budget of tokens."""
        return micro_batches(batch.lengths.tolist(), budget, rows)

    @abstractmethod
    def score(self, batch: Batch, temperature: float, chunk_size: int) -> Iterator[ReferenceChunk]:
        """The batch's actions in reading order, `chunk_size` at a time."""


class ModelReference(Reference):
    """Another model on the same device."""

    _head: Head  # only while it is loaded, since it may hold a copy of the output layer
    _shares_head = False  # whether its output layer is the policy's

    def __init__(self, network: Network) -> None:
        self.network = network

    def loaded(self, policy_head: Head) -> AbstractContextManager[None]:
        with self.active():
            head = policy_head if self._shares_head else self.network.head()
        return patched(Patch(vars(self), "_head", head))

    def active(self) -> AbstractContextManager[None]:
        """Wraps each use of the network."""
        return nullcontext()

    def micro_batches(self, batch: Batch, budget: int, rows: range) -> MicroBatches:
        return self.network.micro_batches(batch, budget, rows)

    def score(self, batch: Batch, temperature: float, chunk_size: int) -> Iterator[ReferenceChunk]:
        with self.active():
            hidden_states = self.network.action_hidden_states(batch)
        for states, actions in zip(hidden_states.split(chunk_size), batch.actions.split(chunk_size), strict=True):
            with self.active():
                log_probs = distribution(self._head, states, temperature)
            yield ReferenceChunk(gather_log_probs(log_probs, actions), log_probs)


class InitialPolicy(ModelReference):
    """The policy at step 0: its own network, with the trained weights swapped for a copy of their first values.

    Make it before the first update and before a checkpoint is loaded. It is sharded if the policy is.
    """

    def __init__(self, network: Network, compute: torch.dtype, storage: Storage) -> None:
        super().__init__(network)
        sharded = {weight for weight in model_utils.weights_in_blocks(network.model) if sharding.is_sharded(weight)}
        self._offload = DiskOffload() if storage == "disk" else None

        def copy(weight: Tensor) -> Tensor:
            values = weight.detach().to(compute if weight in sharded else None, copy=True)
            return self._offload.put(values) if self._offload else values

        self.weights = weight_patches(network.model, copy)
        self._in_blocks = [patch for patch in self.weights if patch.owner[patch.key] in sharded]
        self._patches = [patch for patch in self.weights if patch.owner[patch.key] not in sharded]
        self._shares_head = not model_utils.trained_weights(network.output_layer)

    @contextmanager
    def loaded(self, policy_head: Head) -> Iterator[None]:
        """Collective on entry: gather the reference's weights.

        Its blocks overwrite a sharded policy's gathered ones, and need no memory of their own.
        Until the policy is gathered again, only its head can be used.
        """
        blocks = model_utils.blocks(self.network.model)
        with (
            self._offload.loaded() if self._offload else nullcontext(),
            written_when_gathered(blocks, self._in_blocks, lambda patch: sharding.full_tensor(patch.values)),
        ):
            gather = cache(sharding.full_tensor)  # a tied weight is gathered once
            gathered = [Patch(owner, name, gather(values)) for owner, name, values in self._patches]
            with patched(Patch(vars(self), "_patches", gathered)), super().loaded(policy_head):
                yield

    def active(self) -> AbstractContextManager[None]:
        return patched(*self._patches)
