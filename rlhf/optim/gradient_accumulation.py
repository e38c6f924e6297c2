"""Gradient accumulation sums a step's gradient over micro-batches, on one rank or many."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain, zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.optim.optimizer import Optimizer
from rlhf.runtime import interrupts, memory, sharding
from rlhf.utils.row_splitting import MicroBatches


class GradientAccumulator:
    def __init__(self, module: nn.Module, optimizer: Optimizer) -> None:
        self.module = module
        self.optimizer = optimizer
        self.runtime = optimizer.runtime
        smallest_device = min(self.runtime.gather(lambda: memory.capacity(self.runtime.device)))
        trained_count = sum(weight.numel() for weight in optimizer.weights.values())
        self.reduces_once = fits_whole_gradient(trained_count, smallest_device)

    def backward(
        self, plans: Sequence[MicroBatches], loss: Callable[[list[int]], tuple[Tensor, Tensor]], count: int
    ) -> list[float]:
        """Collective: add this rank's part of the gradient of a mean over `count` items.

        `plans` has each rank's micro-batches. For some rows, `loss` gives the sum of their items' losses, and the sums
        of some metrics [M]. Returns each metric's mean over all ranks.
        """
        runtime = self.runtime
        micro_batches = plans[runtime.rank]
        cheapest = next(plan for plan in plans if plan)[-1][-1:]
        metric_means: list[Tensor] = []

        def forward_backward(rows: list[int] | None) -> None:
            """Without rows, it runs a dummy pass that adds nothing, so that the rank joins FSDP2's collectives."""
            weight = 0.0 if rows is None else 1 / count
            with memory.advice("update"), torch.enable_grad():
                with interrupts.in_backward_passes() if runtime.device.type == "cpu" else nullcontext():
                    loss_sum, metric_sums = loss(rows or cheapest)
                (loss_sum * (weight * self.optimizer.loss_scale)).backward()
            metric_means.append(metric_sums.detach() * weight)

        def local_totals() -> list[list[float]]:
            return [sum(metric_means[1:], metric_means[0]).tolist()] if metric_means else []

        def run_unsharded() -> list[list[float]]:
            for rows in micro_batches:
                forward_backward(rows)
            return local_totals()

        if runtime.sharded:
            # Sharded ranks communicate in every pass. So all run equally many, and can stop only between them.
            passes = max(map(len, plans))
            for number, rows in zip_longest(range(1, passes + 1), micro_batches):
                try:
                    runtime.stop_if_asked()
                except BaseException as error:
                    if number > 1 and self.reduces_once and runtime.stopped_cleanly(error):
                        sharding.reduce_in_backward(self.module, True)
                        forward_backward(None)  # FSDP2 frees its accumulated gradients only in a pass that reduces
                    raise
                sharding.reduce_in_backward(self.module, number == passes or not self.reduces_once)
                forward_backward(rows)
            by_rank = runtime.gather(local_totals)
        else:
            by_rank = runtime.attempt(run_unsharded)
        return np.sum(list(chain(*by_rank)), axis=0).tolist()


def fits_whole_gradient(trained_weights: int, device_bytes: int) -> bool:
    """Whether a sharded rank has room to accumulate the whole gradient, and so reduce it only once a step."""
    return 4 * trained_weights <= device_bytes / 8
