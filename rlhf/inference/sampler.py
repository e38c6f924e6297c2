"""A sampler is the local engine's decoding loop. There is a paged one, and a fallback that samples in waves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.chat.completions import CompletionDecoder
from rlhf.inference.engine import Completion, Request
from rlhf.inference.inference_model import InferenceModel
from rlhf.inference.row import Row
from rlhf.models.memory_footprint import MemoryFootprint
from rlhf.runtime import hardware


class Drawn(NamedTuple):
    """What one decode step gives for B rows."""

    tokens: Tensor  # [B]
    log_probs: Tensor  # [B]
    hidden_states: Tensor  # [B, H]

    def copy(self) -> "Drawn":
        return Drawn(*(tensor.clone() for tensor in self))


class Sampler(ABC):
    """Use it within the policy's `for_inference`. `budget` is in bytes, and includes the model's copies."""

    def __init__(self, model: InferenceModel, detokenizer: CompletionDecoder, budget: int) -> None:
        self.model = model
        self.profile = model.profile
        self.footprint = MemoryFootprint.of(model.source.model, model.weights.compute)
        self.budget = budget - model.weights.size  # for the KV cache and a step's logits
        self.version = 0
        self.steps = 0  # the decode steps of this rollout
        self.most_rows = 0  # that any of them had
        self._detokenizer = detokenizer
        self._ended: list[Row] = []  # whose completions have yet to be returned
        self._most_bytes = 0  # that any step of the run has needed
        self._is_stale = True  # whether the model has yet to take up the policy's weights

    @abstractmethod
    def submit(self, request: Request) -> None: ...

    def abort(self, id: int) -> None:
        self._ended = [row for row in self._ended if row.request.id != id]

    def step(self) -> list[Completion]:
        """If this runs out of memory, no token is lost, and it may be called again after `shrink`."""
        model = self.model
        # A graph must hold any cast of a weight, and not just the address of one that autocast has cached.
        autocast = hardware.autocast(model.source.device, model.weights.compute, caches_casts=not self.profile.graphs)
        with torch.no_grad(), autocast:
            if self._is_stale:
                model.load()
                self._is_stale = False
            if not self._decode():
                return []
        completions = [row.completion(self.version) for row in self._ended]
        self._ended = []
        return completions

    def update_weights(self, version: int) -> None:
        self.version = version
        self._is_stale = True
        self._restart()

    def release(self) -> None:
        """Give the memory back. Any unfinished request goes on at the next step."""
        self._restart()
        self.model.release()
        self._is_stale = True

    def close(self) -> None:
        """Also give back what is kept between rollouts."""
        self.release()

    def shrink(self) -> bool:
        """Halve the most memory that a step has needed. Returns False if that cannot help the step that has failed."""
        rows, needed = self._current_need()
        halved = min(self.budget, max(self._most_bytes, needed)) // 2
        if not halved or not (rows or self._ended) or (rows == 1 and halved < needed):
            return False
        self.budget = halved
        self.release()
        return True

    @abstractmethod
    def _current_need(self) -> tuple[int, int]:
        """The number of running rows, and their bytes."""

    @abstractmethod
    def _decode(self) -> bool:
        """Take a few decode steps. Returns whether to give out the rows that have ended."""

    @abstractmethod
    def _restart(self) -> None:
        """Forget every key and value, and let the running rows wait again."""

    def _record(self, rows: Sequence[Row], steps: Sequence[Drawn]) -> None:
        """Read the steps' results on the host, and add them to the rows."""
        all_tokens = torch.stack([step.tokens for step in steps], dim=1).tolist()
        all_log_probs = torch.stack([step.log_probs for step in steps], dim=1).tolist()
        hidden_states = torch.stack([step.hidden_states for step in steps], dim=1)
        self.steps += len(steps)
        self._most_bytes = max(self._most_bytes, self._current_need()[1])
        self.most_rows = max(self.most_rows, len(rows))
        for index, row in enumerate(rows):
            if not row.tokens:
                row.first_version = self.version
            taken = row.extend(all_tokens[index], self._detokenizer)
            row.log_probs += all_log_probs[index][:taken]
            row.hidden_states.append(hidden_states[index, :taken])
            if row.finish_reason:
                self._ended.append(row)
