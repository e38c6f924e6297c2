"""Compares an epoch of DPO with TRL's: seconds and peak memory, on the same pairs, batches and precision.

    python benchmarks/dpo.py preferences.jsonl [--lora]

The file is JSON Lines with a `prompt`, a `chosen` and a `rejected` text. Each side has a process of its own, and they
run one after the other. An epoch includes the reference's log-probs, and leaves out loading, tokenising and saving.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from random_models import peak_bytes

from rlhf.runtime import hardware

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 16
MAX_LENGTH = 512
RANK = 16


def ours(rows: list[dict[str, Any]], args: argparse.Namespace, output: str) -> float:
    from rlhf.config.supervised import DpoConfig
    from rlhf.supervised.trainer import SupervisedTrainer

    settings = {"batch_size": BATCH_SIZE, "max_length": MAX_LENGTH, "precision": args.precision, "progress": False}
    settings |= {"evaluation.every": 0, "checkpoint.every": 0, "lora.rank": RANK if args.lora else None}
    trainer = SupervisedTrainer(
        DpoConfig(model=MODEL, preferences=rows, eval_preferences=rows[:1], output=output, **settings)
    )
    start = time.perf_counter()
    trainer.task.begin(trainer.examples, trainer.held_out)
    return time.perf_counter() - start + sum(line["time/iteration"] for line in trainer)


def trl(rows: list[dict[str, Any]], args: argparse.Namespace, output: str) -> float:
    """With fused Adam, no activation checkpointing, and our malloc settings."""
    import datasets
    import peft
    import transformers
    from trl import DPOConfig, DPOTrainer
    from trl_side import FASTEST, SILENT

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in rows]
    settings = {
        "per_device_train_batch_size": args.trl_rows,
        "gradient_accumulation_steps": BATCH_SIZE // args.trl_rows,
    }
    settings |= {"num_train_epochs": 1, "max_length": MAX_LENGTH, "bf16": args.precision == "bf16"}
    trainer = DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=DPOConfig(output, use_cpu=not torch.cuda.is_available(), **settings | FASTEST | SILENT),
        train_dataset=datasets.Dataset.from_list(chats),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear") if args.lora else None,
    )
    hardware.keep_freed_memory(True)
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preferences", type=Path)
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument(
        "--trl_rows", type=int, default=1, help="Pairs in a pass of TRL's. One needs the least padding."
    )
    parser.add_argument("--side", choices=["ours", "trl"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        rows = list(islice(map(json.loads, args.preferences.read_text().splitlines()), args.pairs))
        with tempfile.TemporaryDirectory() as folder:
            seconds = {"ours": ours, "trl": trl}[args.side](rows, args, str(Path(folder, "run")))
        return print(json.dumps([seconds, peak_bytes()]))
    outputs = (subprocess.check_output([sys.executable, *sys.argv, "--side", side]) for side in ("ours", "trl"))
    (our_seconds, our_peak), (their_seconds, their_peak) = (json.loads(text.splitlines()[-1]) for text in outputs)
    print(f"rlhf: {our_seconds:.0f} s, {our_peak / 1e9:.1f} GB. TRL: {their_seconds:.0f} s, {their_peak / 1e9:.1f} GB")
    print(f"rlhf is {their_seconds / our_seconds:.2f} times as fast, in {our_peak / their_peak:.0%} of the memory")


if __name__ == "__main__":
    main()
