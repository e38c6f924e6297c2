"""The settings of the hardware: device, precision and threads."""

from typing import Literal

from pydantic import PositiveInt

from rlhf.config.base import MayChange, Settings


class RuntimeSettings(Settings):
    device: MayChange[Literal["auto", "cpu", "cuda", "mps"]] = "auto"
    """Where to train. `auto` takes a GPU if there is one."""
    precision: MayChange[Literal["auto", "fp32", "bf16", "fp16"]] = "auto"
    """The precision of matmuls. Trained weights are always fp32. `auto` is bf16 where supported, else fp32."""
    cpu_threads: MayChange[PositiveInt | None] = None
    """Threads for each CPU process. By default torch's choice, or an even share under `accelerate launch`."""
