"""A replica is a second, unsharded policy. It shares the frozen weights, and has its own copy of the trained ones."""

from typing import Any

from torch import nn

from rlhf.models import model_utils
from rlhf.models.loading import ModelSource
from rlhf.models.placement import copy_sharing_frozen, storage_dtype
from rlhf.models.policy import Policy
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime


class Replica(Policy):
    def __init__(self, model: Any, source: ModelSource, micro_batch_tokens: int | None, runtime: Runtime) -> None:
        """`model` is the policy's, with its trained weights chosen, and not yet sharded."""
        self._original = model
        super().__init__(source, micro_batch_tokens, runtime)

    def _load(self, source: ModelSource) -> Any:
        runtime = self.runtime
        model = copy_sharing_frozen(vars(self).pop("_original"), will_be_sharded=False)
        in_blocks = model_utils.weights_in_blocks(model)
        under_adapter = model_utils.has_adapter(model)
        for weight in model.parameters():
            # Matmuls read these in the run's precision, and no update is added to them.
            is_only_multiplied = weight.requires_grad and weight in in_blocks and sharding.can_shard(weight)
            dtype = runtime.dtype if is_only_multiplied else storage_dtype(weight, under_adapter, runtime.dtype)
            if dtype != weight.dtype:
                weight.data = weight.data.to(runtime.device, dtype)
        return nn.Module.to(model, runtime.device)
