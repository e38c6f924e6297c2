"""Measures how soon TRL's PPO learns the `sentiment` workload, on the sentiment recipe's prompts, at one learning rate.

    python benchmarks/trl_learning.py --old_trl old_trl --learning_rate 3e-5 --seconds 900 FOLDER

The policy after iteration N is left in FOLDER/N, saved off the clock, and takes 0.33 GB. Judge it on other prompts
than the recipe's, all of which it may have trained on:

    rlhf evaluate FOLDER/N --baseline distilbert/distilgpt2 --prompts openings.jsonl --max_new_tokens 24 \\
        --reward distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE
"""

import argparse
from pathlib import Path

import torch
from jobs import Side
from speed import WORKLOADS

from rlhf.runtime import hardware

PROMPTS = Path(__file__).parent.parent / "recipes" / "review_openings.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--old_trl", required=True, help="The folder with TRL 1.12.")
    parser.add_argument("--learning_rate", type=float, required=True)
    parser.add_argument("--seconds", type=float, required=True, help="Stop after this much training.")
    parser.add_argument("--kl", type=float, default=12, help="Or once a training batch's KL is above this.")
    args, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    job = WORKLOADS["sentiment"]._replace(
        prompts=str(PROMPTS),
        precision=hardware.choose_precision("auto", device),
        iterations=1000,
        learning_rate=args.learning_rate,
        snapshots=args.folder,
    )
    peer, seconds = Side("trl_side.py", job, args.old_trl), 0.0
    print("Iteration, seconds so far, and the reward and KL of the batch that it trained on")
    for iteration in range(1, job.iterations):
        metrics = peer.iterate()
        seconds += metrics["seconds"]
        print(f"{iteration:3} {seconds:6.0f} {metrics['reward/mean']:6.3f} {metrics['kl/mean']:5.1f}", flush=True)
        if seconds > args.seconds or metrics["kl/mean"] > args.kl:
            break
    peer.stop()


if __name__ == "__main__":
    main()
