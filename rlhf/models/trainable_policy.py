"""The trainable policy adds an adapter, a critic and sharding to the policy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from rlhf.config.tree import Config
from rlhf.models import model_utils, pretrained
from rlhf.models.actor_critic import ActorCritic
from rlhf.models.critic import ValueHead, load_critic
from rlhf.models.loading import ModelSource
from rlhf.models.lora import refuse_bypassed_entries
from rlhf.models.network import Backbone, fuse_activations
from rlhf.models.parity_checks import enable_fast_paths
from rlhf.models.placement import place
from rlhf.models.policy import Policy, causal_network
from rlhf.models.replica import Replica
from rlhf.models.router_loss import RouterLoss
from rlhf.models.trainable_weights import check_tuning, set_trainable_weights
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime


class TrainablePolicy(Policy):
    replica: Replica | None = None  # for a local engine that samples ahead

    def __init__(self, source: ModelSource, config: Config, runtime: Runtime, has_critic: bool) -> None:
        self._config = config
        self._has_critic = has_critic
        self.by_block = runtime.sharded and not config.samples_with_learners_weights
        super().__init__(source, config.micro_batch_tokens, runtime)
        self.by_block &= self.network.chunkable  # any other head runs the blocks once for each chunk of a rank's data
        self.module.actor = self.network
        with self.for_inference(), pretrained.quiet():
            self.network.router_loss = RouterLoss.of(self.network.model, self.probe)
            if source.is_new_run:
                refuse_bypassed_entries(self.network.model, config.lora)
        if self.module.critic is not None:
            with self.for_critic(), pretrained.quiet():
                enable_fast_paths(self.module.critic, self.probe)
        # How rows are split between the ranks depends on whether they are packed, so the ranks must agree on that.
        for backbone in filter(None, [self.network, self.module.critic]):
            backbone.packs = all(runtime.gather(lambda: backbone.packs))  # noqa: B023

    def _load(self, source: ModelSource) -> Any:
        runtime = self.runtime
        config = self._config
        check_tuning(source)
        model = source.load(runtime.dtype, runtime.device, runtime.sharded)
        self.fingerprint = model_utils.fingerprint(model)
        fuse_activations(model)
        set_trainable_weights(model, config, config.seed)
        network = causal_network(model)
        critic, score, self.critic_fingerprint = load_critic(model, source, config, runtime)
        width = critic.model.config.get_text_config().hidden_size if critic else network.output_layer.weight.shape[-1]
        head = ValueHead(width, score).to(runtime.device) if self._has_critic else None
        self.module = ActorCritic(network, critic, head, config)
        if config.samples_with_replica:
            self.replica = Replica(model, source, config.micro_batch_tokens, runtime)
        place(model, runtime)
        if critic:
            place(critic.model, runtime)
        if runtime.sharded:
            sharding.shard_root(self.module, head or nn.Module(), runtime)
        return model

    def for_inference(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._gathered(self.module.actor)

    def for_critic(self) -> AbstractContextManager[None]:
        """Collective on entry: `for_inference` for the critic and the value head."""
        return self._gathered(self.module.critic)

    @contextmanager
    def _gathered(self, backbone: Backbone | None) -> Iterator[None]:
        gathered = sharding.gathered(self.module, backbone, self.by_block) if backbone else nullcontext()
        with gathered, super().for_inference():
            yield
