"""A teacher on a vLLM server. It only reads, so any `vllm serve` will do, and other runs may share it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

import torch

from rlhf.batch import Batch
from rlhf.errors import TrainingError, UsageError
from rlhf.inference.vllm.api import SECONDS_TO_ANSWER, Outage, Refusal, Server
from rlhf.models.other_model import LOWEST_LOG_PROB, TOP_TOKENS
from rlhf.models.reference import Reference, ReferenceChunk
from rlhf.utils.daemon_executor import in_background

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

IDS_IN_A_REQUEST = 16384  # of the comparison of vocabularies
SECONDS_BETWEEN_TRIES = 1.0


def _awaited(call: Coroutine[Any, Any, Answer]) -> Answer:
    """On a thread of its own, since a notebook's thread has an event loop already."""
    return in_background(lambda: asyncio.run(call)).result()


class ServedTeacher(Reference):
    def __init__(self, server: Server, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        try:
            self._model = _awaited(server.served_model(SECONDS_TO_ANSWER))
            self.has_chat_template = _awaited(server.has_chat_template())
        except Outage as outage:
            raise UsageError(f"The teacher's server {server.name} {outage}. Start it with `vllm serve`.") from None
        self.fingerprint = self._model.root
        self.context_length = self._model.max_tokens - 1  # it must write a token after those that it scores

    def has_vocabulary_of(self, tokenizer: Any) -> bool:
        """Whether the server reads every token as the same text."""
        ids = range(len(tokenizer))
        for start in ids[::IDS_IN_A_REQUEST]:
            part = list(ids[start : start + IDS_IN_A_REQUEST])
            if self._retrying(lambda: self._server.detokenize(part)) != tokenizer.decode(part):  # noqa: B023
                return False
        return True

    def score(self, batch: Batch, temperature: float, chunk_size: int) -> Iterator[ReferenceChunk]:
        """A server scores given tokens at a temperature of 1, and the settings allow no other."""
        rows = batch.unpadded_tokens()
        scored = self._retrying(lambda: self._server.prompt_log_probs(self._model.name, rows, TOP_TOKENS))
        places = zip(batch.mask.nonzero()[:, 0].tolist(), batch.positions[batch.mask].tolist(), strict=True)
        log_probs, top_tokens, top_log_probs = [], [], []
        for row, position in places:
            by_token = scored[row][position]
            likeliest = sorted(by_token, key=by_token.__getitem__, reverse=True)[:TOP_TOKENS]
            log_probs.append(by_token[rows[row][position]])
            top_tokens.append(likeliest)
            top_log_probs.append([by_token[token] for token in likeliest])
        device = batch.tokens.device
        own, top = (torch.tensor(each, device=device).clamp(min=LOWEST_LOG_PROB) for each in (log_probs, top_log_probs))
        tokens = torch.tensor(top_tokens, device=device)
        for start in range(0, len(own), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield ReferenceChunk(own[chunk], None, tokens[chunk], top[chunk])

    def _retrying(self, call: Callable[[], Coroutine[Any, Any, Answer]]) -> Answer:
        deadline = time.monotonic() + self._timeout
        has_warned = False
        while True:
            try:
                return _awaited(call())
            except Outage as outage:
                problem = f"The teacher's server {self._server.name} {outage}."
                if isinstance(outage, Refusal) and not outage.may_pass:
                    raise UsageError(problem) from None
                if time.monotonic() > deadline:
                    raise TrainingError(f"{problem} Once it is back, run the same command again.") from None
                if not has_warned:
                    log.warning(f"{problem} Trying again for {self._timeout:g} s (vllm.timeout).")
                has_warned = True
            time.sleep(SECONDS_BETWEEN_TRIES)
