"""The default engine. It samples with the learner's own weights, so they exist only once."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rlhf.chat.completions import CompletionDecoder
from rlhf.chat.markup import Markup
from rlhf.config.tree import Config
from rlhf.inference.engine import Completion, Engine, PolicyWeights, Request
from rlhf.inference.inference_model import FastPaths, InferenceModel
from rlhf.inference.paged_sampler import PagedSampler
from rlhf.inference.parity_checks import verified_sampler
from rlhf.inference.sampler import Sampler
from rlhf.inference.wave_sampler import WaveSampler
from rlhf.models import pretrained
from rlhf.models.policy import Policy
from rlhf.runtime import budgets, hardware, memory
from rlhf.runtime.budgets import MicroBatchSize

log = logging.getLogger(__name__)


class LocalEngine(Engine):
    """The constructor and `awake` gather any sharded weights, and so are collective."""

    shares_weights = True

    def __init__(self, policy: Policy, settings: Config, training_bytes: int = 0) -> None:
        """`training_bytes` is what the learner has yet to allocate on this device."""
        self._policy = policy
        device = policy.runtime.device
        detokenizer = CompletionDecoder(Markup(policy.tokenizer), None)

        def make_sampler(paths: FastPaths) -> Sampler:
            model = InferenceModel(policy.network, policy.runtime.dtype, paths, room=budget // 2)
            if paths.paged:
                return PagedSampler(
                    model, detokenizer, budget, MicroBatchSize(settings.micro_batch_tokens, device.type)
                )
            return WaveSampler(model, detokenizer, budget)

        if device.type == "cpu":
            hardware.keep_freed_memory(True)  # so that the first rollout reuses the pages of the checks' copies
        with policy.for_inference(), pretrained.quiet():
            spare = budgets.spare_bytes(device, training_bytes)
            budget = budgets.sampler_budget(settings.sampler_memory_gb, memory.capacity(device), spare)
            self.sampler = verified_sampler(policy, make_sampler)

    @contextmanager
    def awake(self) -> Iterator[None]:
        self.sampler.steps = self.sampler.most_rows = 0
        try:
            with self._policy.for_inference():
                yield
        finally:
            self.sampler.release()

    def submit(self, request: Request) -> None:
        self.sampler.submit(request)

    def abort(self, id: int) -> None:
        self.sampler.abort(id)

    def step(self) -> list[Completion]:
        """Sampling calls no collective, so on any number of processes it can recover from a lack of memory."""
        try:
            return self.sampler.step()
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            if not self.sampler.shrink():
                raise
        gigabytes = self.sampler.budget / memory.GB
        log.warning(f"Sampling ran out of memory, and goes on with a KV cache of at most {gigabytes:.2g} GB.")
        return []

    def decode_places(self) -> int:
        return self.sampler.steps * self.sampler.most_rows

    def update_weights(self, weights: PolicyWeights, version: int) -> None:
        """The learner has changed the shared weights in place. Any copies of them are made anew at the next step."""
        self.sampler.update_weights(version)

    def close(self) -> None:
        self.sampler.close()
