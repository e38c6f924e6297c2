"""The local engine on a replica of the policy, with which it can sample while the learner changes its own weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from rlhf.config.tree import Config
from rlhf.inference.engine import Completion, PolicyWeights, rounding_error
from rlhf.inference.local_engine import LocalEngine
from rlhf.models import model_utils
from rlhf.models.replica import Replica


class ReplicaEngine(LocalEngine):
    """It calls no collective, and keeps its memory, since it seldom stands idle."""

    shares_weights = False
    updates_between_checks = 10  # its weights are copied in this process, so only a later hook can make it differ

    def __init__(self, replica: Replica, settings: Config, training_bytes: int) -> None:
        super().__init__(replica, settings, training_bytes)
        runtime = replica.runtime
        self.tolerance = rounding_error(runtime.dtype, runtime.device.type)
        self._weights = dict(model_utils.unwrapped(replica.model).named_parameters())
        # On the learner's stream, each decode step would wait for whatever the learner has queued.
        self._stream = torch.cuda.Stream(runtime.device) if runtime.device.type == "cuda" else None

    @contextmanager
    def awake(self) -> Iterator[None]:
        self.sampler.steps = self.sampler.most_rows = 0
        yield

    def step(self) -> list[Completion]:
        with self._on_own_stream():
            return [replace(completion, hidden_states=None) for completion in super().step()]

    def update_weights(self, weights: PolicyWeights, version: int) -> None:
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        for name, tensor in weights:
            self._weights[name].detach().copy_(tensor)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        super().update_weights(weights, version)

    def _on_own_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()
