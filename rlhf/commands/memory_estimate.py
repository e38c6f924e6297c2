"""Estimates one process's memory from the models' shapes alone. docs/scaling.md gives the same arithmetic."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.engine import LOCAL
from rlhf.config.model import CriticSettings
from rlhf.config.tree import Config
from rlhf.inference.device_profile import MAX_ROWS
from rlhf.inference.inference_model import inference_weights
from rlhf.models import model_utils, pretrained
from rlhf.models.fused_lora import is_linear
from rlhf.models.loading import ModelSource, language_model_class, loaded_dtype
from rlhf.models.log_probs import CHUNK_ELEMENTS, CHUNKS_ON_A_GPU
from rlhf.models.memory_footprint import MemoryFootprint
from rlhf.models.other_model import source_beside
from rlhf.models.placement import storage_dtype
from rlhf.models.reference import Storage
from rlhf.models.trainable_weights import check_tuning, set_trainable_weights, skeleton_with_adapter
from rlhf.optim.gradient_accumulation import fits_whole_gradient
from rlhf.rewards.model_loading import reward_config
from rlhf.rewards.specs import model_names
from rlhf.rl.algorithm_choice import reference_storage
from rlhf.rl.setup import critic_model
from rlhf.runtime import sharding
from rlhf.runtime.budgets import MicroBatchSize, sampler_budget
from rlhf.runtime.memory import GB
from rlhf.utils.row_splitting import micro_batches

ENGINE = "engine's replica and cache"
WORKERS = "evaluation workers"
NF4_BYTES = 0.516  # four bits, and an 8-bit scale for every 64 weights
# The CPU's values in these two tables are fitted to glibc's allocator. The others have not been measured.
LIBRARY_BYTES = {"cpu": 0.8 * GB, "cuda": 0.8 * GB, "mps": 0.5 * GB}  # on a GPU, CUDA's context and workspaces
FRAGMENTATION = {"cpu": 1.4, "cuda": 1.2, "mps": 1.2}  # multiplies a stage's tensors, as not every gap is reused


@dataclass(frozen=True)
class Layout:
    """The hardware that the estimate is for."""

    device: str
    device_bytes: int
    dtype: torch.dtype
    processes: int = 1
    sharded: bool = False

    @property
    def shards(self) -> int:
        return self.processes if self.sharded else 1


@dataclass(frozen=True)
class Estimate:
    """All sizes are in bytes."""

    held: dict[str, int]  # resident for the whole run
    stages: dict[str, int]  # what each stage needs on top of that
    checkpoint: int  # on disk
    workers_elsewhere: dict[str, int] = field(default_factory=dict)  # on each device that has no training process

    @property
    def peak(self) -> int:
        return sum(self.held.values()) + max(self.stages.values())

    def fits(self, layout: Layout) -> bool:
        """Processes on a CPU share its memory. The workers' GPUs are taken to be as large as the training's."""
        if layout.device == "cpu":
            needed = self.peak + (layout.processes - 1) * (self.peak - self.held.get(WORKERS, 0))
        else:
            needed = max([self.peak, *(size for device, size in self.workers_elsewhere.items() if device != "cpu")])
        return needed <= layout.device_bytes


class ModelBytes:
    """The bytes that the policy or the critic takes, before any sharding. `unused` is a weight that is dropped."""

    def __init__(
        self, model: Any, config: Config, quantised: bool, layout: Layout, unused: Tensor | None = None
    ) -> None:
        blocks = model_utils.blocks(model)
        in_blocks = model_utils.weights_in_blocks(model)
        depth = max(len(blocks), 1)
        trained_depth = config.top_layers or len(blocks)
        dtype = layout.dtype
        linear = (module.weight for block in blocks for module in block.modules() if is_linear(module))
        in_4bit = {weight for weight in linear if quantised and not weight.requires_grad}
        self.quantised = NF4_BYTES * sum(weight.numel() for weight in in_4bit)  # these are never sharded

        self.frozen = 0
        self.trained = 0  # in fp32
        self.reference = 0  # the trained weights' values at step 0
        self.autocast_trained = 0  # the half-precision copies that autocast makes of trained fp32 matrices
        self.replica = 0  # what an unsharded copy for sampling adds
        autocast_all = 0
        gathered_root = 0
        gathered_blocks = 0
        for weight in set(model.parameters()) - in_4bit - {unused}:
            count = weight.numel()
            stored = count * storage_dtype(weight, model_utils.has_adapter(model), dtype).itemsize
            is_block_matrix = weight in in_blocks and sharding.can_shard(weight)
            gathered = count * dtype.itemsize if is_block_matrix else stored
            autocast = gathered if gathered < stored and not layout.sharded else 0
            autocast_all += autocast
            if weight in in_blocks:
                gathered_blocks += gathered
            else:
                gathered_root += gathered
            if weight.requires_grad:
                self.trained += 4 * count
                self.reference += gathered if layout.sharded else 4 * count
                self.autocast_trained += autocast
                self.replica += gathered
            else:
                self.frozen += stored
                self.replica += stored if layout.sharded else 0

        footprint = self.footprint = MemoryFootprint.of(model, dtype)
        saved_per_block = footprint.saved
        if layout.device != "cpu" and (config.group_size or 1) > 1:
            # Attention sees each of a group's rows with their prompt, and so up to twice the tokens.
            saved_per_block += 4 * footprint.size * footprint.width
        # Besides the activations, the backward pass needs autocast's copies.
        if config.gradient_checkpointing:
            saved = trained_depth * 4 * footprint.width + saved_per_block
            self.autocast_for_backward = self.autocast_trained
        else:
            saved = trained_depth * saved_per_block
            self.autocast_for_backward = autocast_all * trained_depth // depth
        self.activations_per_token = saved + footprint.temporary_activations

        # FSDP gathers the root and two blocks at a time, or the whole model for an engine that samples with it.
        self.gathered_in_update = gathered_root + 4 * gathered_blocks / depth if layout.sharded else 0
        is_gathered_whole = layout.sharded and config.samples_with_learners_weights
        self.gathered = gathered_root + gathered_blocks if is_gathered_whole else int(self.gathered_in_update)
        self.model = model
        self.is_quantised = quantised
        self.head_is_trained = model.get_output_embeddings().weight.requires_grad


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

    gradient = trained / shards
    if layout.sharded and fits_whole_gradient(trained // 4, layout.device_bytes):
        gradient += trained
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
    logit_chunk = 4 * min(CHUNK_ELEMENTS, footprint.vocabulary * work.training_actions)
    if layout.device != "cpu":
        logit_chunk = max(logit_chunk, 4 * footprint.vocabulary * work.training_actions // CHUNKS_ON_A_GPU)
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
    keeps_logits = policy.head_is_trained or config.entropy_coef > 0 or config.teacher is not None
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
    source = source_beside(policy, getattr(config, setting), setting)
    return sum(weight.nbytes for weight in source.skeleton(loaded_dtype(source.config, layout.dtype)).parameters())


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
