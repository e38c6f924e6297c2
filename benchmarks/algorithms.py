"""Compares PPO, GRPO and RLOO on the sentiment recipe, with nothing else changed: reward against KL and time.

    python benchmarks/algorithms.py train FOLDER
    python benchmarks/algorithms.py judge FOLDER COMMAND...

`train` times the runs, so give it the machine. `judge` puts each checkpoint's model in the place of {} in the command,
which must print a JSON object with `reward` and `kl`. Each resumes where it was stopped.
"""

import argparse
import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

RECIPE = Path(__file__).parent.parent / "recipes" / "sentiment.py"
ALGORITHMS, SEEDS, ITERATIONS = ("ppo", "grpo", "rloo"), (0, 1, 2), (12, 24, 34)


def train(folder: Path) -> None:
    # The algorithms take turns, so that a slow spell of the machine does not fall on one of them.
    for seed, algorithm in product(SEEDS, ALGORITHMS):
        flags = f"--algorithm {algorithm} --seed {seed} --evaluation.every 0 --checkpoint.every 12 --checkpoint.keep 3"
        subprocess.run([sys.executable, RECIPE, *flags.split(), "--output", folder / f"{algorithm}-{seed}"], check=True)


def judged(run: Path, iteration: int, command: list[str]) -> dict[str, float]:
    if not (verdict := run / f"judged-{iteration}.json").exists():
        with TemporaryDirectory() as folder:
            model = f"{folder}/model"
            export = [sys.executable, "-m", "rlhf", "export", str(run), "--checkpoint", str(iteration)]
            subprocess.run([*export, "--output", model], check=True, stdout=subprocess.DEVNULL)
            verdict.write_bytes(subprocess.check_output([word.replace("{}", model) for word in command]))
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    seconds = sum(line["time/iteration"] for line in lines if 0 < line["iteration"] <= iteration)
    return {**json.loads(verdict.read_text()), "seconds": seconds}


def report(folder: Path, command: list[str]) -> None:
    print("| Algorithm | Iterations | Seconds | Reward | KL |\n|---|---|---|---|---|")
    for algorithm, iteration in product(ALGORITHMS, ITERATIONS):
        points, cells = [judged(folder / f"{algorithm}-{seed}", iteration, command) for seed in SEEDS], []
        for key, digits in (("seconds", 0), ("reward", 3), ("kl", 1)):
            values = [point[key] for point in points]
            cells.append(f"{fmean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})")
        print(f"| {algorithm.upper()} | {iteration} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["train", "judge"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.stage == "train":
        train(args.folder)
    elif any("{}" in word for word in args.command):
        report(args.folder, args.command)
    else:
        parser.error("judge needs a command with {} in it")


if __name__ == "__main__":
    main()
