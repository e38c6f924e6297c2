"""This says how much memory a device has, and what to do when it runs out."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from rlhf.errors import TrainingError, brief

GB = 10**9

_SMALLER_MODEL = "set lora.rank and load_in_4bit, or shard the model with accelerate_configs/fsdp2.yaml"
ADVICE = {
    "load": f"loading the models: set reward_device to 'offload' and critic.model to 'shared', {_SMALLER_MODEL}",
    "sample": "sampling: lower sampler_memory_gb, micro_batch_tokens, max_new_tokens or max_prompt_tokens",
    "reward": "scoring: lower micro_batch_tokens, or set reward_device to 'offload' or to another device",
    "reference": "running the reference or the critic: lower micro_batch_tokens",
    "update": f"training: lower micro_batch_tokens, set gradient_checkpointing, {_SMALLER_MODEL}",
}


def capacity(device: torch.device) -> int:
    """The total bytes, free or not. That is the same from run to run, so the choices that follow from it are too."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else psutil.virtual_memory().total


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is an out-of-memory error. Only CUDA's allocator has an exception class for it."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "std::bad_alloc")
    from_torch = type(error) is RuntimeError or type(error).__module__.startswith("torch")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        from_torch and any(phrase in str(error) for phrase in phrases)
    )


@contextmanager
def advice(stage: str) -> Iterator[None]:
    """Turns an out-of-memory error into a message that names the settings which bound this stage."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold the tensors, and saving the run needs a little room
        raise TrainingError(
            f"Out of memory while {ADVICE[stage]}. `rlhf check --no_weights` shows what each stage needs. "
            f"({brief(error)})"
        ) from error
