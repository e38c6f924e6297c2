"""Estimates a process's memory in `rlhf train` from the models' shapes. docs/scaling.md has the arithmetic."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import transformers

from rlhf.algorithms.algorithm import Algorithm
from rlhf.commands.model_memory import (
    FRAGMENTATION,
    LIBRARY_BYTES,
    WORKERS,
    Estimate,
    Layout,
    ModelBytes,
    gradient_bytes,
    logit_chunk_bytes,
    whole_model_bytes,
)
from rlhf.config.engine import LOCAL
from rlhf.config.model import CriticSettings
from rlhf.config.tree import Config
from rlhf.inference.device_profile import MAX_ROWS
from rlhf.inference.inference_model import inference_weights
from rlhf.models import model_utils, pretrained
from rlhf.models.loading import ModelSource, language_model_class, loaded_dtype
from rlhf.models.log_probs import CHUNK_ELEMENTS
from rlhf.models.memory_footprint import MemoryFootprint
from rlhf.models.other_model import source_beside
from rlhf.models.reference import Storage
from rlhf.models.trainable_weights import check_tuning, set_trainable_weights, skeleton_with_adapter
from rlhf.rewards.model_loading import reward_config
from rlhf.rewards.specs import model_names
from rlhf.rl.algorithm_choice import reference_storage
from rlhf.rl.setup import critic_model
from rlhf.runtime.budgets import MicroBatchSize, sampler_budget
from rlhf.utils.row_splitting import micro_batches

ENGINE = "engine's replica and cache"


class Workload:
    """One process's share of an iteration, in the worst case: every completion of every turn has the full length."""

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        prompt_lengths: Sequence[int],
        layout: Layout,
        micro_batch_tokens: int,
    ) -> None:
        new_tokens = config.max_new_tokens
        if config.has_turns:
            # An episode counts as one long turn. The environment's replies count only if a limit bounds them.
            limit = config.max_episode_tokens or source.context_length or 2**62
            new_tokens = max(min(new_tokens * config.max_turns, limit - min(prompt_lengths)), 1)
            if config.max_episode_tokens:
                prompt_lengths = [limit - new_tokens]
        self.new_tokens = new_tokens
        self.episodes = math.ceil(config.batch_size / layout.processes)
        group_size = config.group_size or 1
        drawn = config.batch_size // group_size * config.iterations
        # This is the longest prompt that the run is likely to draw.
        self.longest_prompt = int(np.quantile(prompt_lengths, drawn / (drawn + 1), method="higher"))
        self.mean_prompt = float(np.mean(prompt_lengths))
        longest = self.longest_prompt + new_tokens
        mean_length = self.mean_prompt + new_tokens
        budget = max(micro_batch_tokens, longest)
        minibatch = math.ceil(self.episodes / config.minibatches)
        self.inference_tokens = min(budget, int(mean_length * self.episodes))  # in one pass without gradients
        self.training_tokens = min(budget, int(mean_length * minibatch))  # in one micro-batch
        # A group's prompt is read once, which leaves room for more actions.
        unshared = new_tokens + (mean_length - new_tokens) / group_size
        self.training_actions = min(int(self.training_tokens * new_tokens / unshared), minibatch * new_tokens)
        lengths = [longest] * (minibatch - 1) + [min(prompt_lengths) + new_tokens]
        self.accumulates_gradients = len(micro_batches(lengths, budget)) > 1


def estimate(
    config: Config, source: ModelSource, algorithm: Algorithm, prompt_lengths: Sequence[int], layout: Layout
) -> Estimate:
    """The estimate for the training process that shares its device with the most evaluation workers."""
    needs = _one_process(config, source, reference_storage(config, algorithm), prompt_lengths, layout)
    settings = config.evaluation
    if not (settings.every and settings.worker_count):
        return needs
    # A worker has its own whole policy, reference, rewards and judges.
    worker_config = config.model_copy(
        update={
            "reward": config.reward + settings.judges,
            "critic": CriticSettings(),
            "engine": LOCAL,
            "max_staleness": 0,
            "max_new_tokens": settings.max_new_tokens or config.max_new_tokens,
        }
    )
    gpus = [f"cuda:{index}" for index in range(layout.processes)]
    training_devices = gpus if layout.device == "cuda" else [layout.device]
    devices = settings.devices or training_devices[:1]
    sizes = {}
    for device, count in Counter(devices[n % len(devices)] for n in range(settings.worker_count)).items():
        kind = device.partition(":")[0]
        dtype = layout.dtype if kind == layout.device else torch.float32  # another kind may lack half precision
        worker = _one_process(worker_config, source, "memory", prompt_lengths, Layout(kind, layout.device_bytes, dtype))
        del worker.held["optimiser"], worker.stages["update"]
        sizes[device] = count * worker.peak  # the peak counts as resident, since an allocator keeps what it has used
    needs.held[WORKERS] = max(sizes.pop(device, 0) for device in training_devices)
    return replace(needs, workers_elsewhere=sizes)


def _one_process(
    config: Config, source: ModelSource, storage: Storage | None, prompt_lengths: Sequence[int], layout: Layout
) -> Estimate:
    """`storage` is where the process keeps the reference's weights."""
    models = _trained_models(config, source, layout)
    policy = models[0]
    footprint = policy.footprint
    shards = layout.shards
    trained = sum(model.trained for model in models)
    reward_held, reward_loaded, reward_token = _reward_models(config, layout)

    held = {
        "libraries": LIBRARY_BYTES[layout.device],
        "policy": (policy.frozen + policy.trained) / shards + policy.quantised,
        "reference": policy.reference / shards if storage == "memory" else 0,
        "critic": 0,
        "optimiser": 2 * trained / shards,
        "reward models": reward_held,
    }
    if config.samples_with_replica:
        held[ENGINE] = policy.replica
    if config.teacher is not None or config.reference_model is not None:
        held["reference"] = _other_model_bytes(config, source, layout)
    for critic in models[1:]:
        # A copy of the policy shares its quantised weights, and its other frozen ones unless they are sharded.
        is_copy = config.critic.model == "separate"
        frozen = 0 if is_copy and not layout.sharded else critic.frozen
        held["critic"] = (frozen + critic.trained) / shards + (0 if is_copy else critic.quantised)

    gradient = gradient_bytes(trained, layout)
    spare = int(layout.device_bytes - sum(held.values()) - gradient) if layout.device == "cuda" else None
    micro_batch = MicroBatchSize(config.micro_batch_tokens, layout.device)
    scoring_tokens = micro_batch.tokens
    micro_batch.fit(sum(model.footprint.trained_token(config.gradient_checkpointing) for model in models), spare)
    work = Workload(config, source, prompt_lengths, layout, micro_batch.tokens)

    head_elements = footprint.vocabulary * footprint.width
    centred_head = 2 * head_elements if layout.dtype.itemsize < 4 else 0  # half precision needs this copy
    sampling, sampler_outputs = _sampler(config, policy, work, layout, spare and spare - policy.gathered)
    for_inference = policy.gathered + policy.autocast_trained + sampler_outputs + centred_head
    for_inference += work.inference_tokens * footprint.temporary_activations
    logit_chunk = logit_chunk_bytes(footprint, work.training_actions, layout)
    stages = {
        "sample": for_inference + sampling,
        "reward": reward_loaded + min(scoring_tokens, work.inference_tokens) * reward_token + sampler_outputs,
        "reference": for_inference + logit_chunk * (1 if layout.device == "cpu" else 4),
    }
    if config.samples_with_replica:  # it samples during every stage
        held[ENGINE] += FRAGMENTATION[layout.device] * (
            sampling + centred_head + work.inference_tokens * footprint.temporary_activations
        )
    if not config.samples_with_learners_weights:
        del stages["sample"]
    if storage == "disk":
        stages["reference"] += policy.reference / shards

    one_pass = centred_head + sum(
        work.training_tokens * model.activations_per_token + model.autocast_for_backward for model in models
    )
    if policy.head_is_trained:
        stages["reference"] += centred_head  # the reference has a head of its own
        one_pass += 4 * head_elements
    keeps_logits = policy.head_is_trained or config.entropy_coef != 0 or config.teacher is not None
    one_pass += 3 * (logit_chunk if keeps_logits or layout.device != "cpu" else min(logit_chunk, CHUNK_ELEMENTS))
    # The first pass frees its activations as it makes the gradient. A later pass needs both at once.
    in_update = one_pass + gradient if work.accumulates_gradients else max(one_pass, gradient)
    stages["update"] = sum(model.gathered_in_update for model in models) + in_update
    if config.max_staleness and not (layout.sharded and config.reward_device == "auto"):
        scoring = stages.pop("reward")  # it overlaps the other stages
        stages = {name: size + scoring for name, size in stages.items()}
    return Estimate(
        {name: int(size) for name, size in held.items()},
        {name: int(FRAGMENTATION[layout.device] * size) for name, size in stages.items()},
        3 * trained,
    )


def _sampler(
    config: Config, policy: ModelBytes, work: Workload, layout: Layout, spare: int | None
) -> tuple[float, int]:
    """The bytes that the engine gives back after sampling, and those of the hidden states that it returns."""
    footprint = policy.footprint
    device = torch.device(layout.device)
    budget = sampler_budget(config.sampler_memory_gb, layout.device_bytes, spare)
    copies = 0 if policy.is_quantised else inference_weights(policy.model, layout.dtype, device, True, budget // 2).size
    actions = work.episodes * work.new_tokens
    row = footprint.cached * (work.mean_prompt / (config.group_size or 1) + work.new_tokens) + footprint.logits
    wanted = min(work.episodes, MAX_ROWS) * row * (2.5 if layout.device == "cuda" else 1)  # it leaves room to grow
    longest_row = footprint.cached * (work.longest_prompt + work.new_tokens)
    cache = max(min(wanted, budget - copies), longest_row)
    return copies + cache, 2 * 4 * footprint.width * actions


def _trained_models(config: Config, source: ModelSource, layout: Layout) -> list[ModelBytes]:
    """The policy, and after it the critic if that is a model of its own."""
    check_tuning(source)
    model = skeleton_with_adapter(source, loaded_dtype(source.config, layout.dtype))
    set_trainable_weights(model, config, config.seed)
    critic_name = critic_model(config)
    policy = ModelBytes(model, config, source.quantised, layout)
    if critic_name == "shared":
        return [policy]
    if critic_name != "separate":
        critic_config = pretrained.load(transformers.AutoConfig, critic_name, "critic", source.trust)
        dtype = loaded_dtype(critic_config, layout.dtype)
        model = pretrained.skeleton(language_model_class(critic_config), critic_config, source.trust, dtype)
        set_trainable_weights(model, config, config.seed)
    head = model.get_output_embeddings().weight
    is_tied = head is model.get_input_embeddings().weight
    return [policy, ModelBytes(model, config, source.quantised, layout, unused=None if is_tied else head)]


def _other_model_bytes(config: Config, policy: ModelSource, layout: Layout) -> int:
    """Each process holds the whole of a local teacher or reference_model."""
    if config.teacher_is_served:
        return 0
    setting = "reference_model" if config.teacher is None else "teacher"
    return whole_model_bytes(source_beside(policy, getattr(config, setting), setting), layout)


def _reward_models(config: Config, layout: Layout) -> tuple[float, float, int]:
    """The bytes that are resident, those that are loaded for scoring, and those of each token in a micro-batch."""
    device = config.reward_device
    if layout.device == "cuda" and device.startswith("cuda:"):
        # Every process has a copy on that GPU, which matters here only if a policy is on it too.
        copies = layout.processes if int(device.removeprefix("cuda:")) < layout.processes else 0
    else:
        copies = int(device in ("auto", "offload", layout.device))
    held = 0.0
    loaded = 0.0
    activations = 0
    settings = config.evaluation
    judges = settings.judges if settings.every and not settings.worker_count else []
    trust = config.trust_remote_code
    for name in model_names(config.reward + judges) if copies else ():
        model = pretrained.skeleton(
            transformers.AutoModelForSequenceClassification, reward_config(name, trust), trust, layout.dtype
        )
        size = sum(weight.nbytes for weight in model.parameters())
        footprint = MemoryFootprint.of(model, layout.dtype)
        activations = max(activations, footprint.temporary_activations)
        if device == "offload" and layout.device != "cpu":  # one block is on the device at a time
            in_blocks = sum(weight.nbytes for weight in model_utils.weights_in_blocks(model))
            loaded += size - in_blocks + in_blocks / footprint.depth
        elif device == "auto" and layout.sharded:
            held += size / layout.shards
            loaded += size
        else:
            held += size * copies
    return held, loaded, activations
