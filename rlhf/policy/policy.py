"""The policy with its sampler, reference and critic, ready on its device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rlhf import anatomy, pretrained
from rlhf.algorithms.kl import kl_and_entropy
from rlhf.batch import Batch, micro_batches
from rlhf.episode import Episode
from rlhf.errors import UsageError
from rlhf.policy.actor_critic import ActorCritic, trained
from rlhf.policy.critic import ValueHead, load_critic
from rlhf.policy.footprint import Footprint
from rlhf.policy.loading import ModelSource
from rlhf.policy.log_probs import chosen, chunk_rows, distribution
from rlhf.policy.network import Network, Trunk, fuse_activations
from rlhf.policy.placement import place
from rlhf.policy.proof import STEPS, fastest_exact
from rlhf.policy.reference import Reference
from rlhf.policy.sampler import Sampler, sampler_budget
from rlhf.policy.settings import PolicySettings
from rlhf.policy.tuning import choose_weights
from rlhf.runtime import memory, sharding
from rlhf.runtime.processes import Runtime

PROBE_TEXT = "Some plain words, to see how the model reads them: 1, 2 and 3."


class Policy:
    def __init__(
        self, source: ModelSource, settings: PolicySettings, seed: int, micro_batch_tokens: int, runtime: Runtime
    ) -> None:
        self.runtime, self.tokenizer, self.micro_batch_tokens = runtime, source.tokenizer, micro_batch_tokens
        self.model: Any = source.load(runtime.dtype, runtime.device, runtime.sharded)
        self.fingerprint = anatomy.fingerprint(self.model)
        fuse_activations(self.model)
        choose_weights(self.model, settings, seed)
        network = Network(self.model)
        if network.output_layer is None:
            name = type(self.model).__name__
            raise UsageError(f"The model, a {name}, has no output layer. Load it with AutoModelForCausalLM.")
        critic, score, self.critic_fingerprint = load_critic(self.model, self.tokenizer, settings, seed, runtime)
        width = critic.model.config.get_text_config().hidden_size if critic else network.output_layer.weight.shape[-1]
        self.module = ActorCritic(network, critic, ValueHead(width, score).to(runtime.device), settings)
        for model in (self.model, critic.model) if critic else (self.model,):
            place(model, runtime)
        if runtime.sharded:
            sharding.shard_root(self.module, self.module.value_head, runtime)
        self.reference = Reference(self.model, runtime.dtype)

        with self.acting(), pretrained.quiet():
            self.module.actor, decoder = fastest_exact(self.model, self._probe(source.context_length))
        budget = sampler_budget(settings, memory.capacity(runtime.device))
        self.sampler = Sampler(self.module.actor, decoder, Footprint.of(self.model, runtime.dtype), budget)

    def _probe(self, context_length: int | None) -> list[int]:
        ids = self.tokenizer.encode(PROBE_TEXT, add_special_tokens=False) or [0]
        length = max(min(24, context_length or 24), STEPS + 2)
        return (ids * length)[:length]

    # Each of these three is collective on entry. Inside, each process may do as much or as little as it has to.

    def acting(self) -> AbstractContextManager[None]:
        """For `sampler`."""
        return self._whole(self.module.actor)

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """For `compare_with_reference`."""
        with self.acting(), self.reference.fetched():
            yield

    def valuing(self) -> AbstractContextManager[None]:
        """For `critic_features` and the value head."""
        return self._whole(self.module.critic)

    @contextmanager
    def _whole(self, trunk: Trunk | None) -> Iterator[None]:
        gathered = nullcontext() if trunk is None else sharding.gathered(self.module, trunk)
        with gathered, torch.no_grad(), self.runtime.autocast():
            yield

    def compare_with_reference(self, episodes: Sequence[Episode], features: list[Tensor], temperature: float) -> None:
        """Fill in reference log-probs, exact KLs and entropies. The sampler's `features` spare the policy a pass."""
        network = self.module.actor
        head = reference_head = network.head()
        if trained(network.output_layer):
            with self.reference.active():
                reference_head = network.head()
        rows_at_once = max(chunk_rows(network) // 8, 1)  # several tensors of that size are alive together
        for rows, batch in self._micro_batches(episodes):
            with self.reference.active():
                reference_features = network.action_features(batch)
            actions = batch.tokens.gather(1, batch.positions)[batch.mask]
            inputs = (torch.cat([features[row] for row in rows]), reference_features, actions)
            results = []
            for own, reference, taken in zip(*(tensor.split(rows_at_once) for tensor in inputs), strict=True):
                log_p = distribution(head, own, temperature)
                with self.reference.active():
                    log_q = distribution(reference_head, reference, temperature)
                results.append(torch.stack([chosen(log_q, taken), *kl_and_entropy(log_p, log_q)]))
            table = torch.cat(results, dim=1).cpu().split([len(features[row]) for row in rows], dim=1)
            for row, figures in zip(rows, table, strict=True):
                episode = episodes[row]
                episode.reference_log_probs, episode.kls, episode.entropies = figures.tolist()

    def critic_features(self, episodes: Sequence[Episode], features: list[Tensor]) -> list[Tensor]:
        """For each episode, [A, H]: what the value head reads. A shared critic reads the sampler's `features`."""
        critic: Trunk | None = self.module.critic
        if critic is None:
            return features
        found: dict[int, Tensor] = {}
        for rows, batch in self._micro_batches(episodes):
            found |= zip(rows, critic.action_features(batch).split([len(features[row]) for row in rows]), strict=True)
        return [found[row] for row in range(len(episodes))]

    def _micro_batches(self, episodes: Sequence[Episode]) -> Iterator[tuple[list[int], Batch]]:
        for rows in micro_batches([len(episode.tokens) for episode in episodes], self.micro_batch_tokens):
            yield rows, Batch.of([episodes[row] for row in rows]).select(range(len(rows)), self.runtime.device)
