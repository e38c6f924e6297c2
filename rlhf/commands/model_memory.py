"""What the memory estimates of all trainers share: the hardware, and the bytes that a trained model takes."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from rlhf.config.model import ModelSettings
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.training import CheckSettings
from rlhf.models import model_utils
from rlhf.models.fused_lora import is_linear
from rlhf.models.loading import ModelSource, loaded_dtype
from rlhf.models.log_probs import CHUNK_ELEMENTS, CHUNKS_ON_A_GPU
from rlhf.models.memory_footprint import MemoryFootprint
from rlhf.models.placement import storage_dtype
from rlhf.optim.gradient_accumulation import fits_whole_gradient
from rlhf.runtime import hardware, memory, sharding
from rlhf.runtime.memory import GB
from rlhf.runtime.processes import Runtime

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
        self, model: Any, config: ModelSettings, quantised: bool, layout: Layout, unused: Tensor | None = None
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
        if layout.device != "cpu" and (getattr(config, "group_size", None) or 1) > 1:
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
        is_gathered_whole = layout.sharded and getattr(config, "samples_with_learners_weights", False)
        self.gathered = gathered_root + gathered_blocks if is_gathered_whole else int(self.gathered_in_update)
        self.model = model
        self.is_quantised = quantised
        head = model.get_output_embeddings()  # a reward model has none
        self.head_is_trained = head is not None and head.weight.requires_grad


def layout_for(config: RuntimeSettings, target: CheckSettings, runtime: Runtime | None) -> Layout:
    """This launch's hardware, except where `target` asks about another."""
    if runtime is None and config.device == "cuda" and not torch.cuda.is_available():  # assume a usual large GPU
        device = torch.device("cuda")
        precision = config.precision.replace("auto", "bf16")
        capacity = 80 * memory.GB
    else:
        device = torch.device(hardware.choose_device_type(config.device))
        precision = hardware.choose_precision(config.precision, device)
        capacity = memory.capacity(device)
    return Layout(
        device.type,
        int(target.device_gb * memory.GB) if target.device_gb else capacity,
        hardware.DTYPES[precision],
        target.processes or (runtime.world_size if runtime else 1),
        target.sharded or bool(runtime and runtime.sharded),
    )


def memory_report(needs: Estimate, layout: Layout) -> dict[str, Any]:
    return {
        "layout": asdict(layout) | {"dtype": str(layout.dtype).removeprefix("torch.")},
        "memory": asdict(needs) | {"peak": needs.peak, "fits": needs.fits(layout)},
    }


def logit_chunk_bytes(footprint: MemoryFootprint, actions: int, layout: Layout) -> int:
    """The logits that exist at once, for a micro-batch with so many actions."""
    chunk = 4 * min(CHUNK_ELEMENTS, footprint.vocabulary * actions)
    return chunk if layout.device == "cpu" else max(chunk, 4 * footprint.vocabulary * actions // CHUNKS_ON_A_GPU)


def gradient_bytes(trained: int, layout: Layout) -> float:
    is_also_whole = layout.sharded and fits_whole_gradient(trained // 4, layout.device_bytes)
    return trained / layout.shards + (trained if is_also_whole else 0)


def whole_model_bytes(source: ModelSource, layout: Layout) -> int:
    return sum(weight.nbytes for weight in source.skeleton(loaded_dtype(source.config, layout.dtype)).parameters())
