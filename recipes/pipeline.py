"""The whole of RLHF on SmolLM2-135M-Instruct: supervised tuning, a reward model, PPO, and a held-out verdict.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/pipeline.py \\
        --preferences train.jsonl --eval_preferences eval.jsonl --output runs/pipeline

Each row of the two files has `prompt`, `chosen` and `rejected`. The verdict comes from a second reward model, of
another base and seed, which PPO never sees. Run the same command again to resume where it stopped. A stage's
setting is a flag after the stage's name, such as `--ppo.kl.coef 0.1`, and `--all.device cpu` is for every stage.

With 2,689 pairs it took 46 minutes on two CPU cores with native bf16. The policy won on 67% of the held-out prompts
(docs/results.md).
"""

import argparse
import json
import os
import sys
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import rlhf

SETTINGS: dict[str, dict[str, Any]] = {
    "sft": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "top_layers": 8,
        "epochs": 0.1,
        "batch_size": 16,
        "max_length": 256,
        "evaluation.every": 0,  # on a CPU, it would take longer than the tuning
    },
    "reward": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "epochs": 1, "max_length": 192},
    "judge": {
        "model": "distilbert/distilbert-base-uncased",
        "seed": 1,
        "top_layers": 2,
        "epochs": 1,
        "max_length": 192,
    },
    "ppo": {
        "top_layers": 8,
        "iterations": 60,
        "batch_size": 64,
        "group_size": 8,
        "minibatches": 2,
        "learning_rate": 5e-4,
        "warmup_iterations": 3,
        "kl.coef": 0.003,
        "max_prompt_tokens": 128,
        "max_new_tokens": 64,
        "checkpoint.every": 5,
        "evaluation.every": 1000,  # that is, only before and after
        "evaluation.duration": 64,
    },
}


def read_flags() -> tuple[argparse.Namespace, dict[str, dict[str, Any]]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preferences", required=True)
    parser.add_argument("--eval_preferences", required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/pipeline"))
    args, rest = parser.parse_known_args()
    words = [part for word in rest for part in (word.split("=", 1) if word.startswith("--") else [word])]
    settings = {stage: dict(stage_settings) for stage, stage_settings in SETTINGS.items()}
    while words:
        flag = words.pop(0)
        text = words.pop(0) if words and not words[0].startswith("--") else "true"
        stage, _, name = flag.removeprefix("--").replace("-", "_").partition(".")
        if stage not in (*settings, "all") or not name:
            parser.error(f"{flag} must be --STAGE.SETTING VALUE, with one of the stages {', '.join(settings)} or all")
        try:
            value = json.loads(text) if text == "null" or text.startswith(("[", "{")) else text
        except ValueError as error:
            parser.error(f"{flag} {text} is not JSON ({error})")
        for stage_settings in settings.values() if stage == "all" else [settings[stage]]:
            stage_settings[name] = value
    return args, settings


def win_rate(rows: list[dict[str, Any]], at_equal_length: bool) -> list[float]:
    """The win rate and its 95% interval, in which a prompt counts once however many rows it has.

    The win rate at equal length is read off a line through wins against the difference in length (Dubois et al. 2024).
    """
    rows = [row for row in rows if row["gain"] is not None]
    wins = np.array([(np.sign(row["gain"]) + 1) / 2 for row in rows])
    longer = np.array([row["after"]["episodes"][0]["tokens"] - row["before"]["episodes"][0]["tokens"] for row in rows])
    terms = np.stack([np.ones(len(rows)), at_equal_length * np.tanh(longer / (longer.std() or 1))], axis=1)
    _, prompt, copies = np.unique([json.dumps(row["prompt"]) for row in rows], return_inverse=True, return_counts=True)
    resampled = np.random.default_rng(0).multinomial(len(copies), np.ones(len(copies)) / len(copies), size=1000)
    scales = (np.sqrt(times / copies)[prompt] for times in [1, *resampled])
    rate, *others = (np.linalg.lstsq(terms * scale[:, None], wins * scale, rcond=None)[0][0] for scale in scales)
    return np.clip([rate, *np.quantile(others, [0.025, 0.975])], 0, 1).tolist()


def main() -> None:
    args, settings = read_flags()
    pairs = {"preferences": args.preferences, "eval_preferences": args.eval_preferences}
    tuned, reward, judge = (str(args.output / stage / "model") for stage in ("sft", "reward", "judge"))
    inputs = {
        "sft": {"data": args.preferences, "eval_data": args.eval_preferences},
        "reward": pairs,
        "judge": pairs,
        "ppo": {"model": tuned, "reward": reward, "prompts": args.preferences, "eval_prompts": args.eval_preferences},
    }
    settings = {
        stage: inputs[stage] | stage_settings | {"output": args.output / stage}
        for stage, stage_settings in settings.items()
    }
    ppo = rlhf.Config(**settings["ppo"])  # a mistake should not wait for three stages

    rlhf.sft(**settings["sft"])
    rlhf.train_reward(**settings["reward"])
    rlhf.train_reward(**settings["judge"])
    rlhf.Trainer(ppo).run()
    verdict = rlhf.evaluate(
        args.output / "ppo",
        reward=judge,
        evaluation={"duration": None},
        output=next(path for number in count(1) if not (path := args.output / f"verdict-{number}").exists()),
        **{
            name: getattr(ppo, name) for name in ("device", "precision", "cpu_threads", "trust_remote_code", "progress")
        },
    )
    if int(os.environ.get("RANK", 0)) == 0:
        print(f"By the judge, at a KL of {verdict.after['eval/kl/mean']:.1f}, the policy beats its starting point on")
        for at_equal_length, how in ((False, "of the held-out prompts"), (True, "at equal length")):
            rate, low, high = win_rate(verdict.rows, at_equal_length)
            print(f"  {rate:.1%} {how} (95% interval {low:.1%} to {high:.1%})")


if __name__ == "__main__":
    try:
        main()
    except rlhf.UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
