"""On-policy distillation against `sft` on the teacher's samples, given the same time.

    python benchmarks/distillation.py PROMPTS HELD_OUT_PROMPTS FOLDER

SmolLM2-135M learns from SmolLM2-135M-Instruct. `sft` gets the processor time that the distillation took, for sampling
and tuning together. Both students are then measured by their own samples' exact KL from the teacher.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rlhf

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"max_new_tokens": 80, "progress": False}
LONGEST_PROMPT = 160  # characters
# With the template, a prompt has over 32 tokens. So an answer that was cut off is cut again, and teaches no stop.
MAX_LENGTH = 112
TUNING = {"model": STUDENT, "chat_template": TEACHER, "batch_size": 8, "evaluation.every": 0, "progress": False}


def seconds_of(work: Callable[[], Any]) -> float:
    """Processor time, which other programs on the machine hardly change."""
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("held_out")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--learning_rate", type=float, default=2e-4)
    parser.add_argument("--answers", type=int, default=400, help="For sft. Choose it so that the two times match.")
    args = parser.parse_args()
    splits = rlhf.split_prompts(args.prompts, args.held_out)
    prompts, held_out = ([row for row in rows if len(row["prompt"]) <= LONGEST_PROMPT] for rows in splits)
    tuning = TUNING | {"learning_rate": args.learning_rate}

    def distil() -> None:
        data = {"prompts": prompts, "eval_prompts": held_out, "teacher": TEACHER, "algorithm": "distill"}
        schedule = {"iterations": args.iterations, "warmup_iterations": 2}
        rlhf.train(**tuning | SAMPLING | data | schedule, output=args.folder / "distill")

    def sft() -> None:
        sampled = rlhf.generate(TEACHER, prompts=prompts, count=args.answers, batch_size=64, **SAMPLING)
        rows = [{"prompt": row["prompt"], "completion": row["after"]} for row in sampled]
        rlhf.sft(**tuning, data=rows, eval_data=rows[:1], epochs=1, max_length=MAX_LENGTH, output=args.folder / "sft")

    for name, work in (("distill", distil), ("sft", sft)):
        seconds = seconds_of(work)
        baseline = "auto" if name == "distill" else None
        result = rlhf.evaluate(args.folder / name, baseline=baseline, teacher=TEACHER, prompts=held_out, **SAMPLING)
        for side, metrics in (("untrained", result.before), (f"{name}, {seconds:.0f} s", result.after)):
            keys = ("kl/mean", "reward/mean", "text/truncated", "length/mean")
            if metrics:
                print(side, json.dumps({key: metrics[f"eval/{key}"] for key in keys}), flush=True)


if __name__ == "__main__":
    main()
