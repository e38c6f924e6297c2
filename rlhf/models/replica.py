"""A replica is a second, unsharded policy. It shares the frozen weights, and has its own copy of the trained ones."""

from typing import Any

from rlhf.models import model_utils
from rlhf.models.loading import ModelSource
from rlhf.models.placement import copy_sharing_frozen, move
from rlhf.models.policy import Policy
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime


class Replica(Policy):
    def __init__(self, model: Any, source: ModelSource, micro_batch_tokens: int | None, runtime: Runtime) -> None:
        """`model` is the policy's, with its trained weights chosen, and not yet sharded."""
        self._original = model
        super().__init__(source, micro_batch_tokens, runtime)

    def _load(self, source: ModelSource) -> Any:
        model = copy_sharing_frozen(vars(self).pop("_original"), will_be_sharded=False)
        # Matmuls read these in the run's precision, and no update is added to them.
        matrices = {
            each for each in model_utils.weights_in_blocks(model) if each.requires_grad and sharding.can_shard(each)
        }
        move(model, model_utils.has_adapter(model), self.runtime, matrices)
        return model
