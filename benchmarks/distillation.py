"""On-policy distillation against `sft` on the teacher's samples, given the same time.

    python benchmarks/distillation.py PROMPTS HELD_OUT_PROMPTS FOLDER

SmolLM2-135M learns from SmolLM2-135M-Instruct. `sft` is to get the processor time that the distillation took, for
sampling and tuning together. Both students are then measured by their own samples' exact KL from the teacher.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rlhf

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"max_new_tokens": 48, "progress": False}
LONGEST_PROMPT = 160  # characters
# A student learns to stop only where the teacher would, and without this the teacher seldom does in so few tokens.
BRIEFLY = " Answer in one sentence."
TUNING = {"model": STUDENT, "chat_template": TEACHER, "batch_size": 8, "evaluation.every": 0, "progress": False}


def seconds_of(work: Callable[[], Any]) -> float:
    """Processor time, which other programs on the machine hardly change."""
    start = time.process_time()
    work()
    return time.process_time() - start


def sampled_by_teacher(prompts: list[str], samples: int, output: Path) -> list[dict[str, Any]]:
    """The episodes. An evaluation says how each one ended, and needs a reward for it, which goes unused."""
    settings = {"reward": "reward_models.length:brevity", "evaluation": {"samples": samples}, "batch_size": 64}
    rlhf.evaluate(TEACHER, prompts=prompts, **SAMPLING | settings, output=output)
    rows = map(json.loads, (output / "results.jsonl").read_bytes().splitlines())
    return [episode for row in rows for episode in row["after"]["episodes"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("held_out")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--samples", type=int, default=3, help="Of each prompt, for sft. Make the two times match.")
    args = parser.parse_args()
    prompts, held_out = (
        [row["prompt"] + BRIEFLY for row in rows if len(row["prompt"]) <= LONGEST_PROMPT]
        for rows in rlhf.split_prompts(args.prompts, args.held_out)
    )
    tuning = TUNING | {"learning_rate": args.learning_rate}

    def distil() -> None:
        data = {"prompts": prompts, "eval_prompts": held_out, "teacher": TEACHER, "algorithm": "distill"}
        schedule = {"iterations": args.iterations, "warmup_iterations": 2}
        rlhf.train(**tuning | SAMPLING | data | schedule, output=args.folder / "distill")

    def sft() -> None:
        episodes = sampled_by_teacher(prompts, args.samples, args.folder / "samples")
        rows = [{key: each[key] for key in ("prompt", "completion")} for each in episodes if each["ending"] != "length"]
        print(f"The teacher ended {len(rows)} of its {len(episodes)} answers.")
        rlhf.sft(**tuning, data=rows, eval_data=rows[:1], epochs=1, output=args.folder / "sft")

    for name, work in (("distill", distil), ("sft", sft)):
        seconds = seconds_of(work)
        settings = {"baseline": "auto" if name == "distill" else None, "teacher": TEACHER, "evaluation": {"samples": 2}}
        result = rlhf.evaluate(
            args.folder / name, prompts=held_out, **SAMPLING | settings, output=args.folder / f"{name}-evaluation"
        )
        for side, metrics in (("untrained", result.before), (f"{name}, {seconds:.0f} s", result.after)):
            keys = ("kl/mean", "reward/mean", "text/truncated", "length/mean")
            if metrics:
                print(side, json.dumps({key: metrics[f"eval/{key}"] for key in keys}), flush=True)


if __name__ == "__main__":
    main()
