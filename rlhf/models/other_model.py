"""A teacher or a `reference_model` on the policy's device. Whether it suits the policy is settled before it loads."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from rlhf.batch import Batch
from rlhf.config.model import ModelSettings
from rlhf.errors import UsageError
from rlhf.models.loading import ModelSource
from rlhf.models.log_probs import distribution, gather_log_probs
from rlhf.models.policy import Policy
from rlhf.models.reference import ModelReference, ReferenceChunk

TOP_TOKENS = 20  # the most that a vLLM server gives by default. A local teacher gives as many, and so trains alike
LOWEST_LOG_PROB = -100.0  # a model may rule a token out with −inf


class OtherModel(ModelReference):
    """`vocabulary_size` is the policy's. Models of one family often pad the same tokens to different sizes."""

    def __init__(self, model: Policy, vocabulary_size: int, is_teacher: bool) -> None:
        super().__init__(model.network)
        self.fingerprint = model.fingerprint
        self._vocabulary_size = vocabulary_size
        self._is_teacher = is_teacher

    def score(self, batch: Batch, temperature: float, chunk_size: int) -> Iterator[ReferenceChunk]:
        own_size = self.network.vocabulary_size
        readable = replace(batch, tokens=torch.where(batch.tokens < own_size, batch.tokens, 0))
        hidden_states = self.network.action_hidden_states(readable)
        for states, actions in zip(hidden_states.split(chunk_size), batch.actions.split(chunk_size), strict=True):
            log_probs = distribution(self._head, states, temperature).clamp_(min=LOWEST_LOG_PROB)
            if log_probs.shape[1] != self._vocabulary_size:  # a negative width crops
                log_probs = F.pad(log_probs, (0, self._vocabulary_size - log_probs.shape[1]), value=LOWEST_LOG_PROB)
            chunk = ReferenceChunk(gather_log_probs(log_probs, actions), log_probs)
            if self._is_teacher:
                top = log_probs.topk(min(TOP_TOKENS, self._vocabulary_size))
                chunk = chunk._replace(top_tokens=top.indices, top_log_probs=top.values)
            yield chunk


def source_beside(policy: ModelSource, model: Any, setting: str) -> ModelSource:
    """The source of a model that is to read the policy's own token ids. `setting` names it in messages."""
    is_loaded = not isinstance(model, str)
    if is_loaded and model is policy.given and policy.trains:
        raise UsageError(f"The {setting} is the very model that is trained. Give a copy of it, or its name.")
    # A model that was built in memory has no tokenizer to compare, and so must at least be of the same size.
    is_nameless = is_loaded and not getattr(model, "name_or_path", "")
    tokenizer = policy.tokenizer if is_nameless else None
    try:
        source = ModelSource(ModelSettings(model=model, tokenizer=tokenizer, trust_remote_code=policy.trust), False)
    except UsageError as error:
        raise UsageError(f"The {setting} cannot be used. {error}") from None
    has_other_size = is_nameless and source.vocabulary_size != policy.vocabulary_size
    if has_other_size or source.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise another_vocabulary(setting)
    return source


def another_vocabulary(setting: str) -> UsageError:
    return UsageError(
        f"The {setting} has another vocabulary than the model, so its log-probs would be those of other tokens. "
        "Give one with the same tokenizer."
    )
