"""A row is a request inside the local engine, with what has been sampled for it so far."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import cast

import torch
from torch import Tensor

from rlhf.chat.completions import CompletionDecoder
from rlhf.inference.engine import Completion, FinishReason, Request
from rlhf.inference.kv_cache import NO_SLOTS, Slots
from rlhf.inference.stop_strings import ends_with_stop_string


@dataclass(eq=False)
class Row:
    request: Request
    seed: int
    slots: Slots = field(default_factory=lambda: NO_SLOTS)  # in the paged KV cache, while the row is running
    finish_reason: FinishReason | None = None
    first_version: int = 0
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    hidden_states: list[Tensor] = field(default_factory=list)  # chunks [steps, H]

    @property
    def context(self) -> list[int]:
        return self.request.tokens + self.tokens

    @property
    def position(self) -> int:
        """That of the newest token, which the next decode step reads."""
        return len(self.request.tokens) + len(self.tokens) - 1

    @property
    def remaining(self) -> int:
        """The most decode steps that it can still take."""
        return self.request.max_tokens - len(self.tokens)

    def can_share_a_step(self, other: "Row") -> bool:
        """A step has one temperature, one cut and one set of stop ids."""
        shared = attrgetter("temperature", "cut", "stop_ids")
        return shared(self.request) == shared(other.request)

    def extend(self, tokens: list[int], detokenizer: CompletionDecoder) -> int:
        """Add the tokens up to and including the one that ends the row. Returns how many that is."""
        request = self.request
        for taken, token in enumerate(tokens, 1):
            self.tokens.append(token)
            if token in request.stop_ids:
                self.finish_reason = "stop_token"
            elif ends_with_stop_string(detokenizer, request.tokens, self.tokens, request.stop_strings):
                self.finish_reason = "stop_string"
            elif not self.remaining:
                self.finish_reason = "length"
            if self.finish_reason:
                return taken
        return len(tokens)

    def completion(self, version: int) -> Completion:
        return Completion(
            self.request.id,
            self.tokens,
            self.log_probs,
            cast(FinishReason, self.finish_reason),
            self.first_version,
            version,
            torch.cat(self.hidden_states),
        )
