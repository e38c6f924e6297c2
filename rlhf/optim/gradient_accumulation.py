"""A step's gradient, a micro-batch at a time, in one process or many."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.optim.optimizer import Optimizer
from rlhf.runtime import interrupts, memory, sharding

MicroBatches = list[list[int]]  # one process's micro-batches, each as its rows


class GradientAccumulator:
    def __init__(self, module: nn.Module, optimizer: Optimizer) -> None:
        self.module, self.optimizer, self.runtime = module, optimizer, optimizer.runtime
        smallest_device = min(self.runtime.gather(lambda: memory.capacity(self.runtime.device)))
        trained_count = sum(weight.numel() for weight in optimizer.weights.values())
        self.reduces_once = fits_whole_gradient(trained_count, smallest_device)

    def backward(
        self, plans: Sequence[MicroBatches], loss: Callable[[list[int]], tuple[Tensor, Tensor]], count: int
    ) -> list[float]:
        """Collective: add this process's part of the gradient of a mean over `count` items.

        `loss` gives, for some rows, the sum of their items' losses, and sums of figures [F]. Returns each one's mean.
        """
        runtime, sums = self.runtime, list[Tensor]()
        cheapest = next(plan for plan in plans if plan)[-1][-1:]

        def one_pass(rows: list[int] | None) -> None:
            """None is a pass of no weight."""
            weight = 0.0 if rows is None else 1 / count
            with memory.advice("update"), torch.enable_grad():
                with interrupts.in_backward_passes() if runtime.device.type == "cpu" else nullcontext():
                    summed, figures = loss(rows or cheapest)
                (summed * (weight * self.optimizer.loss_scale)).backward()
            sums.append(figures.detach() * weight)

        def totals() -> list[list[float]]:
            return [sum(sums[1:], sums[0]).tolist()] if sums else []

        def all_passes() -> list[list[float]]:
            for rows in plans[runtime.rank]:
                one_pass(rows)
            return totals()

        if runtime.sharded:
            self._in_step(one_pass, plans[runtime.rank], max(map(len, plans)))
        shares = runtime.gather(totals) if runtime.sharded else runtime.attempt(all_passes)
        return np.sum([own for share in shares for own in share], axis=0).tolist()

    def _in_step(self, one_pass: Callable[[list[int] | None], None], mine: MicroBatches, count: int) -> None:
        """Sharded processes talk in every pass. So all make as many, and can stop only between them."""
        for number, rows in zip_longest(range(1, count + 1), mine):
            try:
                self.runtime.stop_if_asked()
            except BaseException as error:
                if number > 1 and self.reduces_once and self.runtime.stopped_cleanly(error):
                    sharding.reduce_in_backward(self.module, True)
                    one_pass(None)  # FSDP2 lets go of what it has summed only in a pass that reduces
                raise
            sharding.reduce_in_backward(self.module, number == count or not self.reduces_once)
            one_pass(rows)


def fits_whole_gradient(trained_weights: int, device_bytes: int) -> bool:
    """If so, a sharded process sums its micro-batches' gradients itself, and sends them once for each step."""
    return 4 * trained_weights <= device_bytes / 8
