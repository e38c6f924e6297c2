"""A teacher is a reference that also names its likeliest tokens. This one is a model on the policy's device."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

from rlhf.batch import Batch
from rlhf.models.log_probs import distribution, gather_log_probs
from rlhf.models.network import Network
from rlhf.models.reference import ModelReference, ReferenceChunk

TOP_TOKENS = 20  # the most that a vLLM server gives by default. A local teacher gives as many, and so trains alike
LOWEST_LOG_PROB = -100.0  # a teacher may rule a token out with −inf


class LocalTeacher(ModelReference):
    """`vocabulary_size` is the student's. Models of one family often pad the same tokens to different sizes."""

    def __init__(self, network: Network, fingerprint: str, vocabulary_size: int) -> None:
        super().__init__(network)
        self.fingerprint = fingerprint
        self._vocabulary_size = vocabulary_size

    def score(self, batch: Batch, temperature: float, chunk_size: int) -> Iterator[ReferenceChunk]:
        own_size = self.network.vocabulary_size
        readable = replace(batch, tokens=torch.where(batch.tokens < own_size, batch.tokens, 0))
        hidden_states = self.network.action_hidden_states(readable)
        for states, actions in zip(hidden_states.split(chunk_size), batch.actions.split(chunk_size), strict=True):
            log_probs = distribution(self._head, states, temperature).clamp_(min=LOWEST_LOG_PROB)
            if log_probs.shape[1] != self._vocabulary_size:  # a negative width crops
                log_probs = F.pad(log_probs, (0, self._vocabulary_size - log_probs.shape[1]), value=LOWEST_LOG_PROB)
            top = log_probs.topk(min(TOP_TOKENS, self._vocabulary_size))
            yield ReferenceChunk(gather_log_probs(log_probs, actions), log_probs, top.indices, top.values)
