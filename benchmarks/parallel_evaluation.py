"""Times a run with blocking and with parallel evaluation, where an evaluation takes as long as a step.

    python benchmarks/parallel_evaluation.py [ITERATIONS]

It is the sentiment recipe's workload, evaluated after every iteration. The training has one core, and a worker another.
Each run is timed from the start of its process to its end.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

PROMPTS = Path(__file__).parent.parent / "recipes" / "review_openings.jsonl"
WORKLOAD = (
    "--model distilbert/distilgpt2 --reward distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE "
    "--max_new_tokens 24 --top_layers 3 --device cpu --cpu_threads 1 --evaluation.every 1 --progress false"
)
FIRST_GUESS = 32  # episodes


def run(iterations: int, episodes: int, parallel: bool) -> tuple[float, float, float, dict[str, float]]:
    """Seconds in all, for a step and for an evaluation, and the last evaluation's metrics."""
    with tempfile.TemporaryDirectory() as output:
        flags = (
            f"{WORKLOAD} --iterations {iterations} --evaluation.duration {episodes} --evaluation.parallel {parallel}"
        )
        started = time.perf_counter()
        command = [sys.executable, "-m", "rlhf", "train", *flags.split(), "--prompts", PROMPTS, "--output", output]
        after = json.loads(subprocess.check_output([*command, "--json"]))["after"]
        seconds = time.perf_counter() - started
        lines = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
    step, evaluation = (
        median(line[key] for line in lines if key in line) for key in ("time/iteration", "time/evaluation")
    )
    return seconds, step, evaluation, after


def main() -> None:
    iterations = int(sys.argv[1]) if sys.argv[1:] else 12
    _, step, evaluation, _ = run(3, FIRST_GUESS, False)
    episodes = round(FIRST_GUESS * step / evaluation)
    print(f"{iterations} iterations, and evaluations of {episodes} episodes", flush=True)
    blocking, parallel = (run(iterations, episodes, mode) for mode in (False, True))
    for name, (seconds, step, evaluation, _) in (("blocking", blocking), ("parallel", parallel)):
        print(f"{name}: {seconds:.1f} s (a step {step:.1f} s, an evaluation {evaluation:.1f} s)")
    same = "the same" if blocking[3] == parallel[3] else "DIFFERENT"
    print(f"Parallel takes {parallel[0] / blocking[0]:.2f} of the time, and its last metrics are {same}.")


if __name__ == "__main__":
    main()
