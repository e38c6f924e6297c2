"""Measures the seconds and peak memory until a file of prompts is ready to train on. It needs no network.

    python benchmarks/many_prompts.py [ROWS ...]

Each measurement is of a new process, from its start until `rlhf.Trainer` has been made, with a tiny random model. A row
has a prompt of 10 to 30 words and an answer.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet

MODEL = """
import sys, transformers
from benchmarks.random_models import Path, Shape, save_random_model
transformers.logging.disable_progress_bar()
save_random_model(Shape(16, 16, 1, 2, 2, 10000, True), Path(sys.argv[1]), "cpu")
"""
START = """
import sys, rlhf
rlhf.Trainer(rlhf.Config(model=sys.argv[1], prompts=sys.argv[2], reward="reward_models.length:brevity", progress=False))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def write(folder: Path, count: int) -> list[Path]:
    rng, words = random.Random(0), [f"w{number}" for number in range(1, 10000)]
    paths = [folder / f"{count}.{kind}" for kind in ("jsonl", "csv", "parquet")]
    with paths[0].open("w") as lines, paths[1].open("w", newline="") as table:
        writer = csv.DictWriter(table, ["prompt", "answer"])
        writer.writeheader()
        for number in range(count):
            row = {"prompt": " ".join(rng.choices(words, k=rng.randint(10, 30))), "answer": f"a{number}"}
            lines.write(json.dumps(row) + "\n")
            writer.writerow(row)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(paths[1]), paths[2])
    return paths


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = os.path.join(scratch, "model")
        subprocess.run([sys.executable, "-c", MODEL, model], cwd=Path(__file__).parent.parent, check=True)
        for count in map(int, sys.argv[1:] or ["100", "100000", "1000000"]):
            for path in write(Path(scratch), count):
                started = time.perf_counter()
                kibibytes = int(subprocess.check_output([sys.executable, "-c", START, model, path], cwd=scratch))
                print(
                    f"{path.name}: {time.perf_counter() - started:.1f} s, {kibibytes * 1024 / 1e9:.2f} GB", flush=True
                )


if __name__ == "__main__":
    main()
