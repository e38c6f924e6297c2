"""The default engine. It samples with the learner's own module, so the weights exist only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from rlhf.chat.completions import CompletionDecoder
from rlhf.chat.markup import Markup
from rlhf.config.tree import Config
from rlhf.inference import parity_checks
from rlhf.inference.engine import Completion, Engine, PolicyWeights, Request
from rlhf.inference.inference_weights import InferenceWeights
from rlhf.inference.memory_footprint import MemoryFootprint
from rlhf.inference.multi_turn_cache import KVCache
from rlhf.inference.sampler import Sampler, sampler_budget
from rlhf.models import pretrained
from rlhf.models.policy import Policy
from rlhf.runtime import memory


class LocalEngine(Engine):
    """A step samples all the waiting requests to their end. Making it, and entering `awake`, are collective."""

    shares_weights = True

    def __init__(self, policy: Policy, config: Config) -> None:
        self._policy = policy
        self._version = 0
        self._waiting: dict[int, Request] = {}
        self._kv_caches: dict[int, KVCache] = {}  # of the last step's requests that may continue
        network = policy.network
        runtime = policy.runtime
        budget = sampler_budget(config, memory.capacity(runtime.device))
        with policy.for_inference(), pretrained.quiet():
            decoder = parity_checks.fastest_decoder(network, policy.probe)
            weights = InferenceWeights(network.model, runtime.dtype, runtime.device.type, budget)
            is_exact = not weights.size or parity_checks.are_exact(weights, network, policy.probe)
            self._keeps_caches = config.has_turns and parity_checks.can_keep_cache(network, decoder, policy.probe)
        self.sampler = Sampler(
            network,
            decoder,
            MemoryFootprint.of(policy.model, runtime.dtype),
            budget,
            weights if is_exact else None,
            CompletionDecoder(Markup(policy.tokenizer), None),
        )

    @contextmanager
    def awake(self) -> Iterator[None]:
        try:
            with self._policy.for_inference():
                yield
        finally:
            self._kv_caches = {}

    def submit(self, request: Request) -> None:
        self._waiting[request.id] = request

    def abort(self, id: int) -> None:
        self._waiting.pop(id, None)

    def step(self) -> list[Completion]:
        waiting = list(self._waiting.values())
        self._waiting = {}
        self._kv_caches = {
            request.id: self._kv_cache_for(request)
            for request in waiting
            if request.may_continue and self._keeps_caches
        }
        completions = []
        for _, alike in groupby(waiting, lambda request: (request.temperature, request.max_tokens)):
            completions += self.sampler.sample(list(alike), self._kv_caches, self._version)
        return completions

    def _kv_cache_for(self, request: Request) -> KVCache:
        """The last one with its id, if the request goes on from that. Otherwise an empty one."""
        cache = self._kv_caches.get(request.id, KVCache())
        return cache if request.tokens[:-1][: cache.length] == cache.tokens else KVCache()

    def update_weights(self, weights: PolicyWeights, version: int) -> None:
        """The learner has changed them in place."""
        self._version = version
        self._kv_caches = {}
