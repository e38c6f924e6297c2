"""The reference seam: the model from which the KL is measured. It takes token ids, and gives their log-probs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rlhf.batch import Batch, micro_batches
from rlhf.models import model_utils
from rlhf.models.actor_critic import trained
from rlhf.models.log_probs import chosen, distribution
from rlhf.models.network import Head, Network
from rlhf.models.weight_swapping import replacements_for, swapped_in
from rlhf.runtime import sharding
from rlhf.runtime.disk_offload import DiskOffload

Storage = Literal["memory", "disk"]  # for a reference that training needs, and one that only evaluation does


class ReferenceChunk(NamedTuple):
    """Of n consecutive actions."""

    log_probs: Tensor  # [n]
    distributions: Tensor | None = None  # [n, V]. With them the KL is exact, and otherwise it is estimated


class Reference(ABC):
    def loaded(self, policy_head: Head) -> AbstractContextManager[None]:
        """Around any calls of `score`, and within the policy's `for_inference`. It may be collective on entry."""
        return nullcontext()

    def micro_batches(self, batch: Batch, budget: int, rows: range) -> list[list[int]]:
        """Which of these rows to score together, within a budget of tokens."""
        return micro_batches(batch.lengths.tolist(), budget, rows)

    @abstractmethod
    def score(self, batch: Batch, temperature: float, chunk_size: int) -> Iterator[ReferenceChunk]:
        """The batch's actions in reading order, `chunk_size` at a time."""


class ModelReference(Reference):
    """Another model on the same device."""

    _head: Head  # only while it is loaded, since it may hold a copy of the output layer

    def __init__(self, network: Network) -> None:
        self.network = network

    @contextmanager
    def loaded(self, policy_head: Head) -> Iterator[None]:
        self._head = self._make_head(policy_head)
        try:
            yield
        finally:
            del self._head

    def _make_head(self, policy_head: Head) -> Head:
        return self.network.head()

    def active(self) -> AbstractContextManager[None]:
        """Around each use of the network."""
        return nullcontext()

    def micro_batches(self, batch: Batch, budget: int, rows: range) -> list[list[int]]:
        return self.network.micro_batches(batch, budget, rows)

    def score(self, batch: Batch, temperature: float, chunk_size: int) -> Iterator[ReferenceChunk]:
        with self.active():
            hidden_states = self.network.action_hidden_states(batch)
        for states, actions in zip(hidden_states.split(chunk_size), batch.actions.split(chunk_size), strict=True):
            with self.active():
                log_probs = distribution(self._head, states, temperature)
            yield ReferenceChunk(chosen(log_probs, actions), log_probs)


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

        self.weights = replacements_for(network.model, copy)
        self._in_blocks = [item for item in self.weights if item.parameters[item.name] in sharded]
        self._others = [item for item in self.weights if item.parameters[item.name] not in sharded]
        self._gathered = self._others

    @contextmanager
    def loaded(self, policy_head: Head) -> Iterator[None]:
        """A sharded policy's gathered blocks are mere copies, so the reference's overwrite them and need no room.

        Until the policy is gathered again, only its head is of use.
        """
        with self._offload.loaded() if self._offload else nullcontext():
            for parameters, name, values in self._in_blocks:
                parameters[name].detach().copy_(sharding.full_tensor(values))
            whole = {
                values: sharding.full_tensor(values) for values in dict.fromkeys(item.values for item in self._others)
            }
            self._gathered = [item._replace(values=whole[item.values]) for item in self._others]
            try:
                with super().loaded(policy_head):
                    yield
            finally:
                self._gathered = self._others

    def _make_head(self, policy_head: Head) -> Head:
        if not trained(self.network.output_layer):
            return policy_head
        with self.active():
            return self.network.head()

    def active(self) -> AbstractContextManager[None]:
        return swapped_in(self._gathered)
