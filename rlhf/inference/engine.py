"""The engine seam: what the trainer asks of anything that samples. docs/engines.md is its manual.

An engine knows nothing of episodes, rewards or processes. `check_engine` tests an implementation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.models import model_utils
from rlhf.runtime import sharding

FinishReason = Literal["stop_token", "stop_string", "length"]


class Cut(NamedTuple):
    """Which tokens an evaluation samples from. Log-probs are those of the uncut distribution, or are not read."""

    top_k: int = 0
    top_p: float = 1.0


UNCUT = Cut()


@dataclass(frozen=True)
class Request:
    id: int  # unique among the unfinished requests
    tokens: list[int]  # the prompt
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy, and its log-probs are those of temperature 1
    seed_key: tuple[int, ...] = (0,)  # the numbers that fix its randomness
    stop_ids: frozenset[int] = frozenset()
    stop_strings: Sequence[str] = ()
    may_continue: bool = False  # a hint: the next request with this id may begin with these tokens
    group: int | None = None  # a hint: requests with the same one begin alike, and gain from sharing a KV cache
    server: str = ""  # which of the engine's `servers` is to take it, if that one is up. Empty for any
    cut: Cut = UNCUT  # only the library's own engines get any other

    @property
    def seed(self) -> int:
        """`seed_key` as one number below 2**63."""
        sequence = np.random.SeedSequence(self.seed_key[0], spawn_key=self.seed_key[1:])
        return int(np.random.default_rng(sequence).integers(2**63))


@dataclass(frozen=True)
class Completion:
    id: int  # its request's
    tokens: list[int]  # the stop token included
    log_probs: list[float]  # of each, under softmax(logits / T)
    finish_reason: FinishReason
    first_version: int  # of the weights that sampled its first token
    last_version: int
    # [tokens, H]: what the output layer read for each token. With these, `shares_weights` spares the learner a pass.
    hidden_states: Tensor | None = None
    server: str = ""  # which of the engine's `servers` sampled it


class PolicyWeights(Iterator[tuple[str, Tensor]]):
    """The policy's trained weights, by their names in the transformers model. Frozen weights never change.

    A sharded weight is gathered only when its turn comes. Copy each tensor, since the learner goes on changing it.
    """

    def __init__(self, model: Any, with_frozen: bool = False) -> None:
        """`with_frozen` gives all that a checkpoint holds, unless the model has an adapter."""
        self.model = model_utils.unwrapped(model)
        # With an adapter, the names are those that the model has after `model.add_adapter(adapter_config)`.
        self.adapter_config = model_utils.adapter_config(model)
        gives_all = with_frozen and self.adapter_config is None
        names: dict[Tensor, str] = {}
        for name, tensor in (
            self.model.state_dict(keep_vars=True).items() if gives_all else self.model.named_parameters()
        ):
            if gives_all or tensor.requires_grad:
                names.setdefault(tensor, name)  # a tied weight is given once
        self._names = iter(names.items())

    def __next__(self) -> tuple[str, Tensor]:
        weight, name = next(self._names)
        return name, sharding.full_tensor(weight.detach())


def rounding_error(dtype: torch.dtype, device_type: str) -> float:
    """The mean error of log-probs, in nats, up to which rounding may be the cause. bf16 usually gives about 0.02."""
    if dtype != torch.float32:
        return 0.1
    return 1e-3 if device_type == "cpu" else 1e-2  # a GPU's attention may use TF32


class Engine(ABC):
    """Samples completions. Each training process has its own, and makes one call at a time."""

    # Whether it samples with the learner's own module. Then its log-probs are π_old's, and it gives hidden states.
    shares_weights = False
    takes_frozen_weights = False  # see `PolicyWeights`
    updates_while_stepping = False  # whether `update_weights` may be called while another thread is in `step`
    tolerance = rounding_error(torch.bfloat16, "cuda")  # the run stops if its log-probs are further from the learner's
    servers: Sequence[str] = ("",)  # the copies of the model behind it that this process must check
    updates_between_checks = 1
    is_closed = False  # the trainer sets it, and refuses such an engine for another run

    @abstractmethod
    def submit(self, request: Request) -> None:
        """Take a request, also while others are under way."""

    @abstractmethod
    def step(self) -> list[Completion]:
        """Do some work, or wait a moment for it. Returns the completions that have ended since the last call."""

    @abstractmethod
    def abort(self, id: int) -> None:
        """Drop a request, so that it gets no completion. It may have ended already: then drop its KV cache."""

    @abstractmethod
    def update_weights(self, weights: PolicyWeights, version: int) -> None:
        """Sample with these weights from now on, and forget any KV cache of the old ones."""

    def awake(self) -> AbstractContextManager[object]:
        """Wraps each rollout. An engine on the learner's device gives its memory back at the end."""
        return nullcontext()

    def decode_places(self) -> int:
        """The last rollout's decode steps, times the most rows that one of them had. 0 if the engine cannot say."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Called once, when the run has ended."""
