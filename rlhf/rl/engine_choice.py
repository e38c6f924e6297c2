"""Builds the engine that the setting `engine` names."""

from contextlib import ExitStack

import torch

from rlhf.config.engine import LOCAL, VLLM
from rlhf.config.tree import Config
from rlhf.errors import UsageError
from rlhf.hooks.loading import make
from rlhf.inference.engine import Engine
from rlhf.inference.local_engine import LocalEngine
from rlhf.inference.replica_engine import ReplicaEngine
from rlhf.inference.vllm.requirements import Requirements
from rlhf.inference.vllm.setup import requirements, vllm_engine
from rlhf.models import pretrained
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.rl.inputs import Inputs
from rlhf.rollout.agreement import longest_prompt
from rlhf.runtime import budgets, hardware
from rlhf.runtime.processes import Runtime
from rlhf.utils import specs


class EngineBuilder:
    """Collective. Make it before the policy loads, so that a mistake is found at once, and call `build` after."""

    def __init__(self, inputs: Inputs, runtime: Runtime, on_error: ExitStack) -> None:
        config = self._config = inputs.evaluation.config
        self._engine: Engine | None = None
        self._connect = lambda: None
        if config.uses_vllm:
            engine = vllm_engine(vllm_requirements(inputs, runtime.dtype, runtime.device.type), config, runtime)
            self._engine = engine
            on_error.callback(engine.close)

            def connect() -> None:
                runtime.on_main(engine.connect)  # the others cannot tell a server that is starting from one that died
                runtime.gather(lambda: None if runtime.is_main else engine.connect())

            if config.engine == VLLM:
                self._connect = connect
            else:
                connect()
        elif config.engine != LOCAL:
            self._engine = _users_engine(config)
            on_error.callback(self._engine.close)
        elif config.max_staleness and runtime.device.type == "cpu" and config.cpu_threads is None:
            # The learner and the engine each have this many threads, which spin if they share a core.
            torch.set_num_threads(min(torch.get_num_threads(), max(hardware.cores() // (2 * runtime.local_size), 1)))

    def build(self, policy: TrainablePolicy) -> Engine:
        if self._engine:
            self._connect()
            return self._engine
        training_bytes = budgets.training_bytes(policy.module)
        if policy.replica:
            return ReplicaEngine(policy.replica, self._config, training_bytes)
        return LocalEngine(policy, self._config, training_bytes)


def vllm_requirements(inputs: Inputs, dtype: torch.dtype, device_type: str) -> Requirements:
    """An episode of several turns has no length in advance, unless `max_episode_tokens` bounds it."""
    source = inputs.evaluation.source
    config = inputs.evaluation.config
    envs = [inputs.env, *(inputs.evaluation.plan.envs.values() if config.evaluation.every else ())]
    lengths = [max(env.prompt_lengths()) + env.max_new_tokens for env in envs]
    lengths.append(longest_prompt(source.context_length, pretrained.longrope_switch(source.config)) + 1)
    tokens = max(*lengths, config.max_episode_tokens or 0)
    return requirements(source, config, dtype, device_type, min(tokens, source.context_length or tokens))


def engine_kind(config: Config) -> str:
    """The processes must agree on this, whereas a user's engine may get other arguments on each."""
    if config.engine in (LOCAL, VLLM):
        return config.engine
    return "URL" if config.uses_vllm else "a user's"


def _users_engine(config: Config) -> Engine:
    engine = make(config.engine, "engine")
    if not isinstance(engine, Engine):
        raise UsageError(f"The engine {specs.name_of(engine)} is no rlhf.Engine. Derive it from that.")
    if engine.is_closed:
        raise UsageError("An earlier run has closed this engine. Make a new one, or give its class.")
    return engine
