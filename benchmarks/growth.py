"""Measures how time and memory grow: with the batch, the completions, the iterations and the processes.

    python benchmarks/growth.py [batch] [length] [iterations] [processes]

Each run has a process of its own, on the CPU. All but `iterations` train distilgpt2 with LoRA on the sentiment reward.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from jobs import SENTIMENT
from random_models import SHAPES, peak_bytes, save_random_model, save_random_prompts

import rlhf

ROOT = Path(__file__).parent.parent
SAMPLER_GB = 1.0
SETTINGS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "prompts": str(ROOT / "recipes" / "review_openings.jsonl"),
    "reward": f"{SENTIMENT}#POSITIVE",
    "lora": {"rank": 16},
    "max_new_tokens": 24,
    "sampler_memory_gb": SAMPLER_GB,
    "evaluation": {"every": 0},
    "device": "cpu",
    "progress": False,
}

Lines = list[dict[str, float]]


def work(output: str, iterations: int, settings: dict[str, Any]) -> None:
    """Wall time is taken between iterations, so it includes logs, checkpoints and the report."""
    run, lines = iter(rlhf.Trainer(rlhf.Config(**SETTINGS | settings, iterations=iterations + 1, output=output))), []
    for _ in range(iterations):
        start, metrics = time.perf_counter(), next(run)
        memory = {"resident": psutil.Process().memory_info().rss / 1e9, "peak": peak_bytes() / 1e9}
        lines.append({"seconds": time.perf_counter() - start, "length": metrics["length/mean"]} | memory)
    Path(output).with_suffix(f".{psutil.Process().pid}.json").write_text(json.dumps(lines))


def run(iterations: int, processes: int = 1, **settings: Any) -> Lines:
    config = str(ROOT / "accelerate_configs" / "multi_cpu.yaml")
    launcher = ["-m", "accelerate.commands.launch", "--quiet", "--config_file", config] if processes > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps([str(Path(folder, "run")), iterations, settings])
        subprocess.run([sys.executable, *launcher, __file__, "--job", job], check=True)
        return json.loads(next(Path(folder).glob("*.json")).read_text())


def seconds(lines: Lines) -> float:
    return median(line["seconds"] for line in lines[1:])


def batch() -> None:
    for size, iterations in ((16, 6), (160, 2)):
        lines = run(iterations, batch_size=size)
        print(f"{size} episodes: {seconds(lines) / size:.3f} s each, and {lines[-1]['peak']:.2f} GB")
    print(f"The sampler's budget is {SAMPLER_GB} GB.")


def length() -> None:
    for tokens in (24, 240):
        (line,) = run(1, batch_size=32, max_new_tokens=tokens)
        logits = 32 * line["length"] * 50257 * 4 / 1e9
        print(f"{line['length']:.0f} tokens: {line['peak']:.2f} GB. One copy of the batch's logits is {logits:.2f} GB.")


def iterations() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(SHAPES["tiny"], Path(folder), "cpu")
        save_random_prompts(8, prompts := Path(folder, "prompts.jsonl"))
        tiny = {"model": folder, "reward": folder, "prompts": str(prompts), "batch_size": 8, "max_new_tokens": 8}
        lines = run(1000, **tiny, lora={}, evaluation={"every": 50, "duration": 8}, cpu_threads=1)
    for start in range(0, 1000, 200):
        part = lines[start : start + 200]
        mean, typical, resident = sum(line["seconds"] for line in part) / 200, seconds(part), part[-1]["resident"]
        print(f"To {start + 200}: a median of {1e3 * typical:.0f} ms, a mean of {1e3 * mean:.0f} ms, {resident:.3f} GB")


def processes() -> None:
    one, two = (seconds(run(4, count, batch_size=64, cpu_threads=1)) for count in (1, 2))
    print(f"One process on one core takes {one:.1f} s, and two on two {two:.1f} s: {one / two:.2f} times as fast.")


def main() -> None:
    measurements = {measure.__name__: measure for measure in (batch, length, iterations, processes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="By default, all.")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return work(*json.loads(args.job))
    if unknown := set(args.names) - set(measurements):
        parser.error(f"{unknown.pop()} is none of {', '.join(measurements)}")
    for name in args.names or measurements:
        measurements[name]()
        sys.stdout.flush()


if __name__ == "__main__":
    main()
