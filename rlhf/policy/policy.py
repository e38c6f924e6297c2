"""The model that is trained, with its reference and critic, ready on its device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from rlhf import anatomy, pretrained
from rlhf.episode import Episode
from rlhf.policy.actor import Actor, checked_network, probe
from rlhf.policy.actor_critic import ActorCritic, trained
from rlhf.policy.critic import ValueHead, load_critic
from rlhf.policy.loading import ModelSource
from rlhf.policy.lora import refuse_bypassed_entries
from rlhf.policy.network import Head, Network, Trunk, fuse_activations
from rlhf.policy.placement import place
from rlhf.policy.proof import choose_passes
from rlhf.policy.reference import Keeping, Reference
from rlhf.policy.router_loss import RouterLoss
from rlhf.policy.settings import PolicySettings
from rlhf.policy.tuning import check_tuning, choose_weights
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime


class Policy(Actor):
    def __init__(
        self,
        source: ModelSource,
        settings: PolicySettings,
        seed: int,
        micro_batch_tokens: int | None,
        runtime: Runtime,
        has_critic: bool,
        keeping: Keeping,
    ) -> None:
        self._settings, self._seed, self._has_critic, self._keeping = settings, seed, has_critic, keeping
        super().__init__(source, micro_batch_tokens, runtime)
        self.module.actor = self.network
        with self.acting(), pretrained.quiet():
            self.network.router_loss = RouterLoss.of(self.network.model, probe(source))
            if source.is_new_run:
                refuse_bypassed_entries(self.network.model, settings.lora)
        if self.module.critic is not None:
            with self.valuing(), pretrained.quiet():
                choose_passes(self.module.critic, probe(source))
        for trunk in filter(None, [self.network, self.module.critic]):  # each process plans the passes of all
            trunk.packs = all(runtime.gather(lambda: trunk.packs))  # noqa: B023

    def _load(self, source: ModelSource) -> Any:
        runtime, settings = self.runtime, self._settings
        check_tuning(source)
        model = source.load(runtime.dtype, runtime.device, runtime.sharded)
        self.fingerprint = anatomy.fingerprint(model)
        fuse_activations(model)
        choose_weights(model, settings, self._seed)
        network = checked_network(model)
        critic, score, self.critic_fingerprint = load_critic(model, source, settings, self._seed, runtime)
        width = critic.model.config.get_text_config().hidden_size if critic else network.output_layer.weight.shape[-1]
        head = ValueHead(width, score).to(runtime.device) if self._has_critic else None
        self.module = ActorCritic(network, critic, head, settings)
        for part in (model, critic.model) if critic else (model,):
            place(part, runtime)
        if runtime.sharded:
            sharding.shard_root(self.module, head or nn.Module(), runtime)
        self.reference = Reference(model, runtime.dtype, self._keeping)
        return model

    @contextmanager
    def acting(self) -> Iterator[None]:
        with self._whole(self.module.actor):
            yield

    @contextmanager
    def comparing(self, with_reference: bool = True) -> Iterator[None]:
        with self.acting(), self.reference.fetched() if with_reference else nullcontext():
            yield

    def valuing(self) -> AbstractContextManager[None]:
        """Collective on entry. For `critic_features` and the value head."""
        return self._whole(self.module.critic)

    @contextmanager
    def _whole(self, trunk: Trunk | None) -> Iterator[None]:
        gathered = nullcontext() if trunk is None else sharding.gathered(self.module, trunk)
        with gathered, super().acting():
            yield

    def _as_reference(self) -> AbstractContextManager[None]:
        return self.reference.active()

    def _reference(self, own_head: Head) -> tuple[Network, Head]:
        if not trained(self.network.output_layer):
            return self.network, own_head
        with self._as_reference():
            return self.network, self.network.head()

    def critic_features(self, episodes: Sequence[Episode], features: list[Tensor]) -> list[Tensor]:
        """For each episode, [A, H]: what the value head reads. A shared critic reads the sampler's `features`."""
        critic: Trunk | None = self.module.critic
        if critic is None:
            return features
        found: dict[int, Tensor] = {}
        for rows, batch in self._micro_batches(critic, episodes):
            found |= zip(rows, critic.action_features(batch).split([len(features[row]) for row in rows]), strict=True)
        return [found[row] for row in range(len(episodes))]
