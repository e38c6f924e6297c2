"""Trains on sharded processes, and notes the most blocks that each has had gathered at once."""

import json
import os
import sys
from pathlib import Path

from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from rlhf.models import model_utils
from rlhf.runtime import sharding
from tests import tiny

blocks = []
gathered_tensors = []  # that are still alive
most = {"blocks": 0}


def note(*_):
    """It counts FSDP2's gathered blocks, and adds what `full_tensor` has gathered for the reference or the server."""
    whole = [block for block in blocks if any(w.ndim > 1 and not sharding.is_sharded(w) for w in block.parameters())]
    block_size = sum(weight.numel() for weight in blocks[0].parameters())
    gathered_tensors[:] = [tensor for tensor in gathered_tensors if not tensor[0].expired()]
    others = sum(count for _, count in gathered_tensors)
    most["blocks"] = max(most["blocks"], len(whole) + others / block_size)


def watch():
    shard_root = sharding.shard_root
    full_tensor = DTensor.full_tensor

    def shard_root_and_watch(root, *arguments):
        for backbone in filter(None, [root.actor, root.critic]):
            blocks.extend(model_utils.blocks(backbone.model))
        shard_root(root, *arguments)
        for block in blocks:
            block.mlp.register_forward_hook(note)
            block.mlp.register_full_backward_pre_hook(note)

    def full_tensor_and_note(tensor):
        result = full_tensor(tensor)
        if tiny.VOCABULARY not in result.shape:  # the embedding and the output layer do not count
            gathered_tensors.append((StorageWeakRef(result.untyped_storage()), result.numel()))
        note()
        return result

    sharding.shard_root = shard_root_and_watch
    DTensor.full_tensor = full_tensor_and_note


if __name__ == "__main__":
    watch()
    for settings in json.loads(sys.argv[1]):
        blocks.clear()
        most["blocks"] = 0
        run = tiny.trainer(reward=tiny.varied, **settings)
        # On a CPU the weights that are saved stay on the device, where a GPU would hand them to the host.
        run.session.save_model = lambda _: None
        run.session.save_if_due = lambda: None
        list(run)
        Path(f"{settings['output']}-{os.environ['RANK']}.json").write_text(json.dumps(most["blocks"]))
