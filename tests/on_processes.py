"""Runs the cases of test_processes.py in every process of a launch, and saves what each process saw."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import rlhf
from tests import tiny

RANK = int(os.environ.get("RANK", 0))
# Seven episodes of unequal length, so that nothing divides evenly.
COMMON = {"batch_size": 7, "micro_batch_tokens": 40, "iterations": 3, "learning_rate": 1e-3, "kl": {"target": 0.1}}


def first_three_fail(completions):
    """In a batch of seven on two processes, that is all of the first process's."""
    whole_share_fails = len(completions) == 3
    scores = tiny.lower_case(completions)
    return [None] * 3 + scores[3:] if whole_share_fails or len(completions) == 7 else scores


CASES = {
    "all": {"minibatches": 2},
    "lora": {"lora": {"rank": 2}, "critic": {"model": "separate"}},
    "top": {"top_layers": 1, "batch_size": 9, "group_size": 3},
    "warm-up": {"critic": {"warmup": 1}},
    "fewer episodes than processes": {"batch_size": 1, "eval_prompts": ["one"], "entropy_coef": 0.1},
    "one process has no valid episode": {"reward": first_three_fail, "eval_prompts": ["a", "b"]},
}


def trainer(case, output, **overrides):
    return tiny.trainer(**COMMON | CASES[case] | {"output": str(output)} | overrides)


def run_case(case, folder):
    run = trainer(case, folder / case)
    if case == "warm-up":
        next(iter(run))
    gradients = tiny.gradients(run)
    run.run()
    if RANK == 0:
        save_file(gradients, folder / f"{case}.safetensors")


def faults(folder):
    run = trainer("all", folder / "inf")
    weight = next(iter(run.model.parameters()))
    step = run._learner.optimizer.step

    def poisoned_step(rate):
        if RANK == 1 and run.iteration == 0:
            (weight.grad.to_local() if hasattr(weight, "to_local") else weight.grad).fill_(torch.inf)
        return step(rate)

    run._learner.optimizer.step = poisoned_step
    run.run()
    (folder / f"layout-{RANK}").write_text(type(weight).__name__)
    try:
        trainer("all", folder / "mistake", reward=lambda completions: [0] * (len(completions) + RANK)).run()
    except rlhf.UsageError as error:
        (folder / f"mistake-{RANK}").write_text(str(error))


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder = Path(sys.argv[1])
    for case in CASES:
        run_case(case, folder)
    faults(folder)
    trainer("lora", folder / "bf16", model=tiny.model("llama").bfloat16(), precision="bf16").run()
    trainer("all", folder / "resumed", checkpoint={"every": 1}).run()
