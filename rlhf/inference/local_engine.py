"""The default engine. It samples with the learner's own module, so the weights exist only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from rlhf.config.tree import Config
from rlhf.inference.engine import Completion, Engine, PolicyWeights, Request
from rlhf.inference.multi_turn_cache import KVCache
from rlhf.inference.parity_checks import can_keep_cache
from rlhf.inference.sampler import Sampler, sampler_budget
from rlhf.models import pretrained
from rlhf.models.policy import Policy
from rlhf.runtime import memory


class LocalEngine(Engine):
    """A step samples all the waiting requests to their end. The constructor and `awake` gather weights collectively."""

    shares_weights = True

    def __init__(self, policy: Policy, config: Config) -> None:
        self._policy = policy
        self._version = 0
        self._waiting: dict[int, Request] = {}
        self._kv_caches: dict[int, KVCache] = {}  # of the last step's requests that may continue
        budget = sampler_budget(config, memory.capacity(policy.runtime.device))
        with policy.for_inference(), pretrained.quiet():
            self.sampler = Sampler(policy, budget)
            self._keeps_caches = config.has_turns and can_keep_cache(policy, self.sampler.decoder)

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
        for _, requests in groupby(waiting, lambda request: (request.temperature, request.max_tokens)):
            completions += self.sampler.sample(list(requests), self._kv_caches, self._version)
        return completions

    def _kv_cache_for(self, request: Request) -> KVCache:
        """The last KV cache with this request's id, if the request continues it. Otherwise an empty one."""
        cache = self._kv_caches.get(request.id, KVCache())
        return cache if request.tokens[:-1][: len(cache.tokens)] == cache.tokens else KVCache()

    def update_weights(self, weights: PolicyWeights, version: int) -> None:
        """There is nothing to copy, because the learner has changed the shared weights in place."""
        self._version = version
        self._kv_caches = {}
