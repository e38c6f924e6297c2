"""Measures what `max_staleness` saves where a rollout and an update take equally long, and have a core each.

    python benchmarks/staleness.py [--batch_size N]

The model is random, so every completion has the full length. The number of epochs is chosen, from a short run, so that
the learner's stages take about as long as the sampling. The two settings then take turns, a whole run each.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import mean
from typing import Any

import transformers
from random_models import Shape, save_random_model, save_random_prompts

import rlhf

SHAPE = Shape(512, 1536, 6, 8, 2, 8192, True)


def reward(completion_ids: list[list[int]]) -> list[float]:
    return [mean(id % 2 for id in ids) for ids in completion_ids]


def timed_run(**settings: Any) -> tuple[float, list[dict[str, Any]]]:
    """The seconds from the first request to the end of the last update, and each iteration's metrics."""
    with tempfile.TemporaryDirectory() as folder:
        config = rlhf.Config(output=Path(folder, "run"), **settings)
        with closing(rlhf.Trainer(config)) as trainer:
            start = time.perf_counter()
            ends = [(time.perf_counter(), line) for line in trainer]
    # The last line comes only once the model is saved, so its own time stands in.
    return ends[-2][0] - start + ends[-1][1]["time/iteration"], [line for _, line in ends]


def sides(lines: list[dict[str, Any]]) -> tuple[float, float]:
    """The mean seconds of the work that can run ahead, and of the learner's."""
    ahead = mean(line["time/sample"] + line["time/reward"] for line in lines)
    return ahead, mean(line["time/reference"] + line["time/update"] for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--epochs", type=int, help="In place of the number that is measured.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--max_new_tokens", type=int, default=96)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(SHAPE, model := Path(folder, "model"), "cpu", with_score=False)
        save_random_prompts(8, prompts := Path(folder, "prompts.jsonl"))
        settings = {"model": model, "prompts": prompts, "reward": reward, "progress": False}
        settings |= {"batch_size": args.batch_size, "max_new_tokens": args.max_new_tokens, "cpu_threads": 1}
        settings |= {"device": "cpu", "precision": "fp32", "evaluation.every": 0, "checkpoint.every": 0}
        lines = timed_run(**settings, iterations=4)[1][1:]
        ahead, learner = sides(lines)
        epochs = args.epochs or 1 + max(round((ahead - learner) / mean(line["time/update"] for line in lines)), 0)
        settings |= {"update_epochs": epochs, "iterations": args.iterations}
        print(f"{args.iterations} iterations of {epochs} epochs")
        for _ in range(args.rounds):
            seconds = {}
            for bound in (0, 2):
                seconds[bound], lines = timed_run(**settings, max_staleness=bound)
                ahead, learner = sides(lines)
                staleness = mean(line["rollout/staleness"] for line in lines)
                print(
                    f"  max_staleness {bound}: {seconds[bound]:.1f} s. A rollout takes {ahead:.2f} s and the learner "
                    f"{learner:.2f} s, at a mean staleness of {staleness:.1f}",
                    flush=True,
                )
            print(f"Sampling ahead takes {seconds[2] / seconds[0]:.2f} of the time")


if __name__ == "__main__":
    main()
