from typing import Literal

from pydantic import Field

from rlhf.config.base import MayChange, Settings


class RuntimeSettings(Settings):
    device: MayChange[Literal["auto", "cpu", "cuda", "mps"]] = "auto"
    """Where to train. `auto` takes a GPU if there is one."""
    precision: MayChange[Literal["auto", "fp32", "bf16", "fp16"]] = "auto"
    """Of matrix products; trained weights are always fp32. `auto` is bf16 where the hardware has it, else fp32."""
    cpu_threads: MayChange[int | None] = Field(default=None, gt=0)
    """For each process on a CPU. By default torch's choice, or an even share of the cores under `accelerate launch`."""
