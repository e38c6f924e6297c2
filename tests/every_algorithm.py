"""The algorithms of test_every_algorithm.py, and the parts of it that need processes of their own."""

import contextlib
import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from recipes.reinforce import Reinforce
from tests import dialogues, on_processes, tiny

ALGORITHMS = {
    "ppo": {"algorithm": "ppo"},
    "grpo": {"algorithm": "grpo"},
    "rloo": {"algorithm": "rloo"},
    "own": {"algorithm": Reinforce},
}
NAMES = [*ALGORITHMS, "distill"]
TURNS = {"environment": dialogues.Chatter, "lockstep_turns": True, "max_new_tokens": 4}
# Options beyond each algorithm's defaults, so that the tests split and kill runs that use them too.
VARIANTS = {
    "ppo": TURNS | {"resample_rounds": 1},
    "grpo": {
        "resample_rounds": 2,
        "mask_truncated_completions": True,
        "loss_aggregation": "sequence_mean",
        "kl": {"coef": 0},
    },
    "rloo": TURNS | {"whiten_advantages": True},
    "own": {},
}


def patchy(completions, completion_ids):
    """A reward that is often equal within a group, sometimes NaN, and sometimes None."""
    return [[0, 0, 0, 0, 1, math.nan, None][sum(ids) % 7] for ids in completion_ids]


def settings(name):
    """Three groups of three, which two processes cannot share without splitting one."""
    common = {"reward": patchy, "batch_size": 9, "group_size": 3, "minibatches": 2, "learning_rate": 1e-3}
    common["invalid_reward_patience"] = None
    if name == "distill":
        return common | TURNS | {"algorithm": "distill", "teacher": tiny.model("llama", seed=3), "kl": {"coef": 1}}
    return common | ALGORITHMS[name] | VARIANTS[name]


def train_each(folder):
    for name in NAMES:
        run = tiny.trainer(**settings(name), iterations=3, micro_batch_tokens=40, output=folder / name)
        next(iter(run))  # until the policy has moved, there is no KL penalty
        gradients = tiny.gradients(run)
        run.run()
        if on_processes.RANK == 0:
            save_file(gradients, folder / f"{name}.safetensors")


def kill_each(folder, model):
    from tests import killing

    for name in NAMES:
        (folder / name).mkdir()
        with contextlib.chdir(folder / name):
            Path("kills.json").write_text(json.dumps(killing.kill_and_finish(4, model=model, **settings(name))))


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"train": train_each, "kill": kill_each}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
