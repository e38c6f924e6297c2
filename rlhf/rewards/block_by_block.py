"""An offloaded reward model runs each block on all micro-batches before the next, so that it is copied only once.

The model's own forward pass still drives the blocks. It is run once for each block: the earlier ones give a stored
output at once, and the pass is cut off after the current one.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from rlhf.models.patching import Forward, patched_forwards
from rlhf.runtime.cpu_offload import CpuOffload


class _BlockDone(BaseException):
    """Carries a block's output out of the forward pass."""


def run_block_by_block(
    passes: Sequence[Callable[[], Tensor]], offloads: Mapping[nn.Module, CpuOffload]
) -> list[Tensor]:
    """Each of `passes` calls the model on a micro-batch. `offloads` has its blocks, bottom to top."""
    outputs: list[Any] = [None] * len(passes)  # of the last block that has run
    finished: list[nn.Module] = []

    def skipping(index: int) -> dict[nn.Module, Forward]:
        return dict.fromkeys(finished, lambda *_, **__: outputs[index])

    for block, offload in offloads.items():
        with offload.loaded():
            for index, run in enumerate(passes):
                try:
                    with patched_forwards(skipping(index) | {block: partial(_run_and_leave, block.forward)}):
                        run()
                except _BlockDone as done:
                    (outputs[index],) = done.args
        finished.append(block)
    results = []
    for index, run in enumerate(passes):
        with patched_forwards(skipping(index)):
            results.append(run())
    return results


def _run_and_leave(forward: Forward, *arguments: Any, **keywords: Any) -> None:
    raise _BlockDone(forward(*arguments, **keywords))
