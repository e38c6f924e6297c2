"""Compares PPO's defaults with one change at a time, on two models with a reward each.

    python benchmarks/defaults.py TASK [CHANGE ...] [--seeds N] [--iterations N] [--learning_rate RATE]

A run is rated by what PPO optimises: the held-out reward, less the default `kl.coef` for each nat of KL. Each run takes
one core, and a change meets the same prompts and random numbers as the defaults do with that seed.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from jobs import SENTIMENT

import rlhf

KL_COEF = 0.05
COMMON: dict[str, Any] = {
    "prompts": Path(__file__).parent.parent / "recipes" / "review_openings.jsonl",
    "max_new_tokens": 12,
    "evaluation": {"every": 1000, "samples": 4},
    "checkpoint": {"every": 0},
    "cpu_threads": 1,
    "progress": False,
}
TASKS: dict[str, dict[str, Any]] = {
    "sentiment": {
        "model": "distilbert/distilgpt2",
        "reward": f"{SENTIMENT}#POSITIVE",
        "top_layers": 3,
        "learning_rate": 2e-4,  # twice the default, in under a third of its iterations
    },
    "brevity": {  # end the sentence soon
        "model": "EleutherAI/pythia-14m",
        "reward": {"spec": "reward_models.length:brevity", "kwargs": {"scale": 50}},
        "stop": ["."],
        "precision": "fp32",
    },
}
CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "groups": {"group_size": 4},
    "warmup": {"warmup_iterations": 5},
    "constant": {"lr_scheduler_type": "constant"},
    "epochs": {"update_epochs": 2},
    "lam_1": {"lam": 1.0},
    "lam_0.8": {"lam": 0.8},
    "slow_critic": {"critic": {"learning_rate": 0.002}},
    "critic_first": {"critic": {"warmup": 3}},
    "head_alone": {"critic": {"vf_coef": 0}},
    "kl_target": {"kl": {"target": 2}},
    "top": {"top_layers": 3},
    "lora": {"top_layers": None, "learning_rate": None, "lora": {"rank": 16}},
}


def run(task: dict[str, Any], change: str, seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as output:
        after = rlhf.train(**COMMON | task | CHANGES[change], seed=seed, output=output).after
    return after["eval/reward/mean"], after["eval/kl/mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("changes", nargs="*", metavar="CHANGE", help=f"Any of {', '.join(CHANGES)}. By default, all.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--learning_rate", type=float, help="In place of the task's. `lora` keeps its own.")
    args = parser.parse_intermixed_args()
    for name in ("seeds", "iterations", "learning_rate"):
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name} must be above 0")
    if unknown := set(args.changes) - set(CHANGES):
        parser.error(f"{unknown.pop()} is no change")
    learning_rate = {"learning_rate": args.learning_rate} if args.learning_rate else {}
    task = TASKS[args.task] | {"iterations": args.iterations} | learning_rate
    new = [name for name in args.changes or CHANGES if task | CHANGES[name] != task]
    changes, seeds = ["none", *new], range(args.seeds)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        runs = {key: pool.submit(run, task, *key) for key in product(changes, seeds)}
        print("Change, reward, KL, rating, and for each seed the rating less that of the defaults")
        for change in changes:
            rewards, kls = zip(*(runs[change, seed].result() for seed in seeds), strict=True)
            ratings = [reward - KL_COEF * kl for reward, kl in zip(rewards, kls, strict=True)]
            if change == "none":
                default_ratings = ratings
            gains = " ".join(
                f"{rating - default:+.3f}" for rating, default in zip(ratings, default_ratings, strict=True)
            )
            print(f"{change:13} {fmean(rewards):.3f} {fmean(kls):5.2f} {fmean(ratings):.3f}  {gains}", flush=True)


if __name__ == "__main__":
    main()
