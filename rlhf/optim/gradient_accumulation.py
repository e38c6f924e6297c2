"""Gradient accumulation sums a step's gradient over micro-batches, on one rank or many."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.models.memory_footprint import MemoryFootprint
from rlhf.optim.optimizer import Optimizer
from rlhf.runtime import budgets, interrupts, memory, sharding
from rlhf.runtime.budgets import MicroBatchSize
from rlhf.utils.row_splitting import MicroBatches


class GradientAccumulator:
    def __init__(
        self,
        module: nn.Module,
        models: Sequence[Any],
        optimizer: Optimizer,
        micro_batch: MicroBatchSize,
        checkpoints: bool,
    ) -> None:
        """`models` are the transformers models in `module`, and `checkpoints` is whether they checkpoint activations.

        Make it once everything is loaded, since it fits the micro-batches to the memory that is left.
        """
        self.module = module
        self.optimizer = optimizer
        self.micro_batch = micro_batch
        runtime = self.runtime = optimizer.runtime
        smallest_device = min(runtime.gather(lambda: memory.capacity(runtime.device)))
        trained_count = sum(weight.numel() for weight in optimizer.weights.values())
        self.reduces_once = fits_whole_gradient(trained_count, smallest_device)
        whole_gradient = 4 * trained_count if runtime.sharded and self.reduces_once else 0
        still_needed = budgets.training_bytes(module) + whole_gradient
        spares = runtime.gather(lambda: budgets.spare_bytes(runtime.device, still_needed))
        spare = min((spare for spare in spares if spare is not None), default=None)
        token_bytes = sum(MemoryFootprint.of(model, runtime.dtype).trained_token(checkpoints) for model in models)
        micro_batch.fit(token_bytes, spare)

    def backward(
        self,
        plan: Callable[[], MicroBatches],
        loss: Callable[[list[int]], tuple[Tensor, Tensor]],
        count: int,
        shortest_row: int,
    ) -> list[float]:
        """Collective: set each weight's gradient to this rank's part of that of a mean over `count` items.

        `plan` gives this rank's micro-batches, at the current size. For some rows, `loss` gives the sum of their items'
        losses, and the sums of some metrics [M]. Returns each metric's mean over all ranks.
        """
        runtime = self.runtime
        metric_means: list[Tensor] = []

        def forward_backward(rows: list[int] | None) -> None:
            """Without rows, it runs a dummy pass that adds nothing, so that the rank joins FSDP2's collectives."""
            weight = 0.0 if rows is None else 1 / count
            with torch.enable_grad():
                with interrupts.in_backward_passes() if runtime.device.type == "cpu" else nullcontext():
                    loss_sum, metric_sums = loss(rows or [shortest_row])
                (loss_sum * (weight * self.optimizer.loss_scale)).backward()
            metric_means.append(metric_sums.detach() * weight)

        def local_totals() -> list[list[float]]:
            return [sum(metric_means[1:], metric_means[0]).tolist()] if metric_means else []

        def run_unsharded() -> list[list[float]]:
            self.module.zero_grad()  # a try that ran out of memory has left a part of the gradient
            metric_means.clear()
            for rows in plan():
                forward_backward(rows)
            return local_totals()

        if runtime.sharded:
            # Sharded ranks communicate in every pass. So all run equally many, and can stop only between them.
            micro_batches = plan()
            passes = max(runtime.gather(lambda: len(micro_batches)))
            for number, rows in zip_longest(range(1, passes + 1), micro_batches):
                try:
                    runtime.stop_if_asked()
                except BaseException as error:
                    if number > 1 and self.reduces_once and runtime.stopped_cleanly(error):
                        sharding.reduce_in_backward(self.module, True)
                        forward_backward(None)  # FSDP2 frees its accumulated gradients only in a pass that reduces
                    raise
                sharding.reduce_in_backward(self.module, number == passes or not self.reduces_once)
                with memory.advice("update"):
                    forward_backward(rows)
            by_rank = runtime.gather(local_totals)
        else:
            by_rank = runtime.attempt(memory.advice("update")(lambda: self.micro_batch.shrinking(run_unsharded)))
        return np.sum(list(chain(*by_rank)), axis=0).tolist()


def fits_whole_gradient(trained_weights: int, device_bytes: int) -> bool:
    """Whether a sharded rank has room to accumulate the whole gradient, and so reduce it only once a step."""
    return 4 * trained_weights <= device_bytes / 8
