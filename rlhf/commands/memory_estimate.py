"""The memory that one process needs, from the models' shapes alone. docs/scaling.md gives the same arithmetic."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor

from rlhf.algorithms.algorithm import Algorithm
from rlhf.batch import micro_batches
from rlhf.config.model import CriticSettings
from rlhf.config.tree import Config
from rlhf.inference.inference_weights import InferenceWeights
from rlhf.inference.memory_footprint import MemoryFootprint
from rlhf.inference.sampler import sampler_budget
from rlhf.models import model_utils, pretrained
from rlhf.models.fused_lora import is_linear
from rlhf.models.loading import ModelSource, language_model_class, loaded_dtype
from rlhf.models.log_probs import CHUNK_ELEMENTS
from rlhf.models.placement import kept_dtype
from rlhf.models.reference import Storage
from rlhf.models.trainable_weights import check_tuning, set_trainable_weights, skeleton_with_adapter
from rlhf.optim.gradient_accumulation import fits_whole_gradient
from rlhf.rewards.checkpoint import reward_config
from rlhf.rewards.specs import model_names
from rlhf.rl.algorithm_choice import reference_storage
from rlhf.rl.setup import critic_model
from rlhf.runtime import sharding
from rlhf.runtime.memory import GB, tokens_per_micro_batch

WORKERS = "evaluation workers"
NF4_BYTES = 0.516  # four bits, and an 8-bit scale for every 64 weights
# An allocator cannot reuse every gap. The CPU's figures are fitted to glibc's, and the others are unmeasured.
LIBRARIES = {"cpu": 0.8 * GB, "cuda": 0.8 * GB, "mps": 0.5 * GB}  # on a GPU, CUDA's context and work spaces
SLACK = {"cpu": 1.4, "cuda": 1.2, "mps": 1.2}  # on a stage's own tensors


@dataclass(frozen=True)
class Layout:
    device: str
    device_bytes: int
    dtype: torch.dtype
    processes: int
    sharded: bool

    @property
    def parts(self) -> int:
        """Into how many each weight is split."""
        return self.processes if self.sharded else 1


@dataclass(frozen=True)
class Estimate:
    """Bytes."""

    held: dict[str, int]  # all the time
    stages: dict[str, int]  # besides, during each stage
    checkpoint: int  # on disk
    workers_elsewhere: dict[str, int] = field(default_factory=dict)  # by device, where no training process is

    @property
    def peak(self) -> int:
        return sum(self.held.values()) + max(self.stages.values())

    def fits(self, layout: Layout) -> bool:
        """Processes on a CPU share its memory. The workers' other GPUs count as being of the training's size."""
        others = (layout.processes - 1) * (self.peak - self.held.get(WORKERS, 0)) if layout.device == "cpu" else 0
        on_other_gpus = (
            size for device, size in self.workers_elsewhere.items() if device != "cpu" and layout.device != "cpu"
        )
        return max([self.peak + others, *on_other_gpus]) <= layout.device_bytes


@dataclass(frozen=True)
class Weights:
    """Bytes of a model that is tuned, before any split."""

    footprint: MemoryFootprint
    frozen: float
    quantised: float  # these are never split
    trained: int  # in fp32
    reference: int
    gathered: float  # whole, in a sharded run
    gathered_in_update: float  # the root and two blocks
    cast: int  # the half-precision copies that autocast makes of fp32 matrices, and the backward pass needs
    cast_trained: int
    copies: int  # that the sampler makes
    trained_depth: int  # blocks that the backward pass goes through
    head_is_trained: bool

    @classmethod
    def of(cls, model: Any, config: Config, quantised: bool, layout: Layout, without: Tensor | None = None) -> Self:
        stack, in_blocks, half = (
            model_utils.blocks(model),
            model_utils.weights_in_blocks(model),
            layout.dtype.itemsize < 4,
        )
        layers = [m.weight for block in stack for m in block.modules() if is_linear(m)]
        packed = {weight for weight in layers if quantised and not weight.requires_grad}
        sizes = {
            weight: kept_dtype(weight, model_utils.has_adapter(model), layout.dtype).itemsize
            for weight in model.parameters()
            if weight not in packed and weight is not without
        }
        matrices = {weight for weight in sizes if weight in in_blocks and sharding.can_shard(weight)}
        gathered = {w: w.numel() * (layout.dtype.itemsize if w in matrices else size) for w, size in sizes.items()}
        cast = [weight for weight in matrices if half and sizes[weight] == 4 and not layout.sharded]
        trained = [weight for weight in sizes if weight.requires_grad]
        in_root = sum(size for weight, size in gathered.items() if weight not in in_blocks)
        head, budget = model.get_output_embeddings(), sampler_budget(config, layout.device_bytes)
        return cls(
            footprint=MemoryFootprint.of(model, layout.dtype),
            frozen=sum(weight.numel() * size for weight, size in sizes.items() if not weight.requires_grad),
            quantised=NF4_BYTES * sum(weight.numel() for weight in packed),
            trained=sum(4 * weight.numel() for weight in trained),
            reference=sum(gathered[weight] if layout.sharded else 4 * weight.numel() for weight in trained),
            gathered=sum(gathered.values()) * layout.sharded,
            gathered_in_update=(in_root + 4 * (sum(gathered.values()) - in_root) / max(len(stack), 1)) * layout.sharded,
            cast=sum(2 * weight.numel() for weight in cast) * (config.top_layers or len(stack)) // max(len(stack), 1),
            cast_trained=sum(2 * weight.numel() for weight in cast if weight.requires_grad),
            copies=0 if quantised else InferenceWeights(model, layout.dtype, layout.device, budget).size,
            trained_depth=config.top_layers or len(stack),
            head_is_trained=head is not None and head.weight.requires_grad,
        )


def estimate(
    config: Config, source: ModelSource, algorithm: Algorithm, prompt_lengths: Sequence[int], layout: Layout
) -> Estimate:
    """For the training process that has the most evaluation workers beside it."""
    needs = _one_process(config, source, reference_storage(config, algorithm), prompt_lengths, layout)
    settings = config.evaluation
    if not (settings.every and settings.worker_count):
        return needs
    gpus = [f"cuda:{index}" for index in range(layout.processes)]
    training_devices = gpus if layout.device == "cuda" else [layout.device]
    devices = settings.devices or training_devices[:1]
    counts = Counter(devices[number % len(devices)] for number in range(settings.worker_count))
    sizes = {
        device: count * _worker(config, source, prompt_lengths, layout, device) for device, count in counts.items()
    }
    beside = max(sizes.pop(device, 0) for device in training_devices)
    return replace(needs, held=needs.held | {WORKERS: beside}, workers_elsewhere=sizes)


def _worker(config: Config, source: ModelSource, prompt_lengths: Sequence[int], layout: Layout, device: str) -> int:
    """A worker has its own whole policy, reference, rewards and judges.

    Its largest stage counts as held, since an allocator keeps what it has once used.
    """
    own = {
        "reward": [*config.reward, *config.evaluation.judges],
        "critic": CriticSettings(),
        "max_new_tokens": config.evaluation.max_new_tokens or config.max_new_tokens,
    }
    kind = device.partition(":")[0]
    dtype = layout.dtype if kind == layout.device else torch.float32  # another kind of device may lack half precision
    alone = Layout(kind, layout.device_bytes, dtype, processes=1, sharded=False)
    needs = _one_process(config.model_copy(update=own), source, "memory", prompt_lengths, alone)
    held = sum(size for name, size in needs.held.items() if name != "optimiser")
    return held + max(size for name, size in needs.stages.items() if name != "update")


def _one_process(
    config: Config, source: ModelSource, storage: Storage | None, prompt_lengths: Sequence[int], layout: Layout
) -> Estimate:
    """For the worst case, in which every completion runs to `max_new_tokens`, in every turn."""
    config, prompt_lengths = _as_one_turn(config, source, prompt_lengths)
    policy, critic = _tuned_models(config, source, layout)
    tuned, own = [policy, *filter(None, [critic])], policy.footprint
    work = _Work.of(config, prompt_lengths, layout)
    trained = sum(model.trained for model in tuned)
    reward_held, reward_stage = _reward_models(config, work, layout)

    held = {
        "libraries": LIBRARIES[layout.device],
        "policy": (policy.frozen + policy.trained) / layout.parts + policy.quantised,
        "reference": policy.reference / layout.parts * (storage == "memory"),
        "critic": 0.0,
        "optimiser": 2 * trained / layout.parts,
        "reward models": reward_held,
    }
    if critic:
        is_copy = config.critic.model == "separate"  # which shares the policy's frozen weights, unless they are split
        frozen = critic.frozen * (layout.sharded or not is_copy)
        held["critic"] = (frozen + critic.trained) / layout.parts + critic.quantised * (not is_copy)

    half = layout.dtype.itemsize < 4
    head = own.vocabulary * own.width
    head_copy = 2 * head * half  # centred
    budget = sampler_budget(config, layout.device_bytes) - policy.copies
    distributions = 0 if config.has_turns else own.distributions(work.episodes * config.max_new_tokens, budget)
    sampled = distributions + 2 * 4 * own.width * work.episodes * config.max_new_tokens
    for_inference = policy.gathered + policy.cast_trained + sampled
    row = own.sampling(1, work.longest_prompt, config.max_new_tokens)
    waves = min(work.episodes, max((budget - distributions) // row, 1)) * row
    chunk = min(4 * CHUNK_ELEMENTS, 4 * own.vocabulary * work.micro_actions)

    whole_gradient = not layout.sharded or fits_whole_gradient(trained // 4, layout.device_bytes)
    gradient = trained * whole_gradient + trained / layout.parts * layout.sharded
    activations = work.micro_tokens * sum(_kept_for_backward(model, config, layout) for model in tuned)
    casts = sum(model.cast_trained if config.gradient_checkpointing else model.cast for model in tuned)
    kept = policy.head_is_trained or config.entropy_coef > 0
    logits = 3 * (chunk if kept else min(chunk, CHUNK_ELEMENTS)) + 4 * head * policy.head_is_trained
    one_pass = activations + casts + head_copy + logits
    # The first pass frees its activations as it makes the gradient. Any other finds the gradient there.
    in_update = one_pass + gradient if work.accumulates else max(one_pass, gradient)
    heads = head_copy * (1 + policy.head_is_trained)
    loaded = policy.reference / layout.parts * (storage == "disk")
    stages = {
        "sample": for_inference + policy.copies + head_copy + waves,
        "reward": reward_stage + sampled,
        "reference": for_inference + heads + loaded + work.tokens * own.in_passing + chunk,
        "update": sum(model.gathered_in_update for model in tuned) + in_update,
    }
    return Estimate(
        {name: int(size) for name, size in held.items()},
        {name: int(SLACK[layout.device] * size) for name, size in stages.items()},
        3 * trained,
    )


def _as_one_turn(config: Config, source: ModelSource, prompt_lengths: Sequence[int]) -> tuple[Config, Sequence[int]]:
    """What an environment will say is unknown. It counts only if `max_episode_tokens` bounds it."""
    if not config.has_turns:
        return config, prompt_lengths
    longest = config.max_episode_tokens or source.context_length or 2**62
    new_tokens = max(min(config.max_new_tokens * config.max_turns, longest - min(prompt_lengths)), 1)
    lengths = [longest - new_tokens] if config.max_episode_tokens else prompt_lengths
    return config.model_copy(update={"max_new_tokens": new_tokens}), lengths


@dataclass(frozen=True)
class _Work:
    """One process's."""

    episodes: int
    longest_prompt: int  # that a batch is likely to hold
    tokens: int  # in a pass without gradients
    micro_tokens: int  # in a training pass
    micro_actions: int
    accumulates: bool  # whether a step has several passes

    @classmethod
    def of(cls, config: Config, prompt_lengths: Sequence[int], layout: Layout) -> Self:
        drawn = config.batch_size // (config.group_size or 1) * config.iterations
        longest = int(np.quantile(prompt_lengths, drawn / (drawn + 1), method="higher"))
        length = float(np.mean(prompt_lengths)) + config.max_new_tokens
        episodes = -(-config.batch_size // layout.processes)
        budget = max(tokens_per_micro_batch(config.micro_batch_tokens, layout.device), longest + config.max_new_tokens)
        in_a_step = -(-episodes // config.minibatches)
        micro_tokens = min(budget, int(length * in_a_step))
        # A group's prompt is read once, which leaves room for more actions.
        unshared = config.max_new_tokens + (length - config.max_new_tokens) / (config.group_size or 1)
        micro_actions = min(int(micro_tokens * config.max_new_tokens / unshared), in_a_step * config.max_new_tokens)
        widest, narrowest = longest + config.max_new_tokens, min(prompt_lengths) + config.max_new_tokens
        accumulates = len(micro_batches([widest] * (in_a_step - 1) + [narrowest], budget)) > 1
        return cls(episodes, longest, min(budget, int(length * episodes)), micro_tokens, micro_actions, accumulates)


def _kept_for_backward(model: Weights, config: Config, layout: Layout) -> int:
    """Bytes for each token."""
    own = model.footprint
    # On a GPU, attention sees a group's rows with their prompt, and so up to twice the tokens.
    saved = own.saved + 4 * own.size * own.width * (layout.device != "cpu" and (config.group_size or 1) > 1)
    if config.gradient_checkpointing:
        return model.trained_depth * 4 * own.width + saved + own.in_passing
    return model.trained_depth * saved + own.in_passing


def _tuned_models(config: Config, source: ModelSource, layout: Layout) -> tuple[Weights, Weights | None]:
    def tuned(model: Any) -> Any:
        set_trainable_weights(model, config, config.seed)
        return model

    check_tuning(source)
    model = tuned(skeleton_with_adapter(source, loaded_dtype(source.config, layout.dtype)))
    name = critic_model(config)
    policy = Weights.of(model, config, source.quantised, layout)
    if name == "shared":
        return policy, None
    if name != "separate":
        own = pretrained.load(transformers.AutoConfig, name, "critic", config.trust_remote_code)
        dtype = loaded_dtype(own, layout.dtype)
        model = tuned(pretrained.skeleton(language_model_class(own), own, config.trust_remote_code, dtype))
    head, tied = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    return policy, Weights.of(model, config, source.quantised, layout, without=None if head is tied else head)


def _reward_models(config: Config, work: _Work, layout: Layout) -> tuple[float, float]:
    """Bytes held all the time, and besides while scoring."""
    where = config.reward_device
    if layout.device == "cuda" and where.startswith("cuda:"):  # every process has a copy there, perhaps beside a policy
        copies = layout.processes * (int(where.removeprefix("cuda:")) < layout.processes)
    else:
        copies = where in ("auto", "offload", layout.device)
    held, loaded, passing = 0.0, 0.0, 0
    judges = config.evaluation.judges if config.evaluation.every and not config.evaluation.worker_count else []
    for name in model_names([*config.reward, *judges]) if copies else ():
        auto_class = transformers.AutoModelForSequenceClassification
        own = reward_config(name, config.trust_remote_code)
        model = pretrained.skeleton(auto_class, own, config.trust_remote_code, layout.dtype)
        size = sum(weight.nbytes for weight in model.parameters())
        in_blocks = sum(weight.nbytes for weight in model_utils.weights_in_blocks(model))
        footprint = MemoryFootprint.of(model, layout.dtype)
        passing = max(passing, work.tokens * footprint.in_passing)
        if where == "offload" and layout.device != "cpu":
            loaded += size - in_blocks + in_blocks / footprint.depth
        elif where == "auto" and layout.sharded:
            held, loaded = held + size / layout.parts, loaded + size
        else:
            held += size * copies
    return held, loaded + passing
