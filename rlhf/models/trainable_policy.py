"""The model that is trained, with its reference and critic, ready on its device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from rlhf.config.model import PolicySettings
from rlhf.episode import Episode
from rlhf.models import model_utils, pretrained
from rlhf.models.actor_critic import ActorCritic, trained
from rlhf.models.critic import ValueHead, load_critic
from rlhf.models.loading import ModelSource
from rlhf.models.lora import refuse_bypassed_entries
from rlhf.models.network import Backbone, Head, Network, fuse_activations
from rlhf.models.parity_checks import enable_fast_paths
from rlhf.models.placement import place
from rlhf.models.policy import Policy, checked_network, probe
from rlhf.models.reference import Keeping, Reference
from rlhf.models.router_loss import RouterLoss
from rlhf.models.trainable_weights import check_tuning, choose_weights
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime


class TrainablePolicy(Policy):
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
        with self.for_inference(), pretrained.quiet():
            self.network.router_loss = RouterLoss.of(self.network.model, probe(source))
            if source.is_new_run:
                refuse_bypassed_entries(self.network.model, settings.lora)
        if self.module.critic is not None:
            with self.for_critic(), pretrained.quiet():
                enable_fast_paths(self.module.critic, probe(source))
        for trunk in filter(None, [self.network, self.module.critic]):  # each process plans the passes of all
            trunk.packs = all(runtime.gather(lambda: trunk.packs))  # noqa: B023

    def _load(self, source: ModelSource) -> Any:
        runtime, settings = self.runtime, self._settings
        check_tuning(source)
        model = source.load(runtime.dtype, runtime.device, runtime.sharded)
        self.fingerprint = model_utils.fingerprint(model)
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
    def for_inference(self) -> Iterator[None]:
        with self._whole(self.module.actor):
            yield

    @contextmanager
    def comparing(self, with_reference: bool = True) -> Iterator[None]:
        with self.for_inference(), self.reference.loaded() if with_reference else nullcontext():
            yield

    def for_critic(self) -> AbstractContextManager[None]:
        """Collective on entry. For `critic_hidden_states` and the value head."""
        return self._whole(self.module.critic)

    @contextmanager
    def _whole(self, trunk: Backbone | None) -> Iterator[None]:
        gathered = nullcontext() if trunk is None else sharding.gathered(self.module, trunk)
        with gathered, super().for_inference():
            yield

    def _as_reference(self) -> AbstractContextManager[None]:
        return self.reference.active()

    def _reference(self, own_head: Head) -> tuple[Network, Head]:
        if not trained(self.network.output_layer):
            return self.network, own_head
        with self._as_reference():
            return self.network, self.network.head()

    def critic_hidden_states(self, episodes: Sequence[Episode], hidden_states: list[Tensor]) -> list[Tensor]:
        """For each episode, [A, H]: what the value head reads. A shared critic reads the sampler's `hidden_states`."""
        critic: Backbone | None = self.module.critic
        if critic is None:
            return hidden_states
        found: dict[int, Tensor] = {}
        for rows, batch in self._micro_batches(critic, episodes):
            found |= zip(
                rows, critic.action_hidden_states(batch).split([len(hidden_states[row]) for row in rows]), strict=True
            )
        return [found[row] for row in range(len(episodes))]
