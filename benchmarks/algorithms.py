"""Reward against KL on the sentiment task, for PPO, RLOO, GRPO and DPO.

    python benchmarks/algorithms.py PROMPTS FOLDER COMMAND...

Each algorithm trains once, and several of its checkpoints are put in the place of {} in the command, which must print
a JSON object with `reward`, `kl` and `distinct_2`. It prints a table, and draws FOLDER/frontier.png with Chromium. A
second start resumes.
"""

import argparse
import json
import shutil
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import plotly.graph_objects as go
from playwright.sync_api import sync_playwright

import rlhf

MODEL, CLASSIFIER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE"
TOKENS, STEPS, EVERY = 16, 60, 20
TRAINING = {"model": MODEL, "top_layers": 3, "evaluation.every": 0, "checkpoint": {"every": EVERY, "keep": 99}}
SAMPLING = {"reward": CLASSIFIER, "max_new_tokens": TOKENS, "progress": False}
# GRPO divides the rewards by their spread, so the same restraint takes a larger coefficient.
KL_COEFS = {"ppo": 0.06, "rloo": 0.06, "grpo": 0.3}
CLEAR_GAP = 0.5
# The prompts, the samples of each, and the settings. The first takes about as long as the other algorithms.
# With more samples, more of the negative openings give a pair, and those have the most to gain.
DPO_RUNS = {
    "dpo": (720, 4, {"epochs": 2, "batch_size": 16, "beta": 0.5}),
    "dpo-all-prompts": (None, 7, {"epochs": 1, "batch_size": 32, "beta": 0.7}),
}


def train_from_rewards(algorithm: str, prompts: str, run: Path) -> None:
    schedule = {"iterations": STEPS, "learning_rate": 1.5e-4, "warmup_iterations": 4, "kl.coef": KL_COEFS[algorithm]}
    rlhf.train(**TRAINING | SAMPLING | schedule, algorithm=algorithm, group_size=4, prompts=prompts, output=run)


def train_from_pairs(prompts: str, run: Path, count: int | None, samples: int, settings: dict[str, Any]) -> None:
    """The classifier picks the best and the worst of the continuations, so the pairs are model-labelled."""
    sampled = run.with_name(f"{run.name}-samples")
    if not sampled.exists():
        rows = rlhf.split_prompts(prompts)[0][:count]
        rlhf.evaluate(MODEL, prompts=rows, **SAMPLING, batch_size=128, evaluation={"samples": samples}, output=sampled)
    pairs = []
    for row in map(json.loads, (sampled / "results.jsonl").read_bytes().splitlines()):
        worst, *_, best = sorted(row["after"]["episodes"], key=lambda episode: episode["reward"])
        if best["reward"] - worst["reward"] > CLEAR_GAP:
            pairs.append({"prompt": row["prompt"], "chosen": best["completion"], "rejected": worst["completion"]})
    data = {"preferences": pairs, "eval_preferences": pairs[:1]}
    rlhf.dpo(**TRAINING | data | settings, learning_rate=1e-4, progress=False, output=run)


def judged(checkpoint: Path, command: list[str]) -> dict[str, float]:
    if not (verdict := checkpoint.parents[1] / f"judged-{checkpoint.name}.json").exists():
        with TemporaryDirectory() as folder:
            model = rlhf.export(checkpoint, Path(folder, "model"))
            verdict.write_bytes(subprocess.check_output([word.replace("{}", str(model)) for word in command]))
    return json.loads(verdict.read_text())


def draw(curves: dict[str, list[dict[str, float]]], path: Path) -> None:
    layout = {"width": 720, "height": 420, "template": "simple_white", "margin": {"t": 20}}
    figure = go.Figure(layout=layout | {"xaxis_title": "KL, nats per sequence", "yaxis_title": "Held-out reward"})
    for name, points in curves.items():
        figure.add_scatter(x=[point["kl"] for point in points], y=[point["reward"] for point in points], name=name)
    figure.update_xaxes(rangemode="tozero")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content(figure.to_html(config={"displayModeBar": False}))
        page.locator(".main-svg").first.screenshot(path=path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not any("{}" in word for word in args.command):
        parser.error("the command needs {} in it")
    curves = {}
    print("| Algorithm | Seconds | Processor seconds | Steps | Reward | KL | Distinct bigrams |\n" + "|---" * 7 + "|")
    for name in (*DPO_RUNS, *KL_COEFS):
        run = args.folder / name
        wall_start, processor_start = time.perf_counter(), time.process_time()
        if name in DPO_RUNS:
            train_from_pairs(args.prompts, run, *DPO_RUNS[name])
        else:
            train_from_rewards(name, args.prompts, run)
        seconds = [f"{time.perf_counter() - wall_start:.0f}", f"{time.process_time() - processor_start:.0f}"]
        checkpoints = sorted(run.glob("checkpoints/iteration-*"))
        algorithm, *variant = name.split("-")
        label = " ".join([algorithm.upper(), *variant])
        points = curves[label] = [judged(checkpoint, args.command) for checkpoint in checkpoints]
        steps = ", ".join(checkpoint.name.rpartition("-")[2].lstrip("0") for checkpoint in checkpoints)
        cells = [", ".join(f"{point[key]:.3f}" for point in points) for key in ("reward", "kl", "distinct_2")]
        print(f"| {' | '.join([label, *seconds, steps, *cells])} |", flush=True)
    draw(curves, args.folder / "frontier.png")


if __name__ == "__main__":
    main()
