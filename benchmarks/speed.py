"""Compares rlhf with TRL on equal settings: seconds an iteration, peak memory, and our share of the hardware's limit.

    pip install --no-deps --target old_trl trl==1.12.0        # the last release with PPO
    python benchmarks/speed.py --old_trl old_trl --reviews openings.jsonl --questions questions.jsonl [WORKLOAD ...]

GRPO runs on the installed TRL, which scripts/setup brings. Both files are JSON Lines with a `prompt`, and
docs/performance.md says what ours held. On a GPU the workloads are random models, and need neither. On a CPU the two
sides take turns, an iteration each, so that both meet the same noise. The first iteration is left out.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers
from jobs import Job, Metrics, Side
from random_models import SHAPES, save_random_model, save_random_prompts

from rlhf.runtime import hardware, matmul

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = {
    "sentiment": Job("distilbert/distilgpt2", "ppo", False, 64, 24, trl_rows=32, sentiment=True, prompts="reviews"),
    "chat": Job(SMOL, "ppo", True, 32, 96, trl_rows=8, prompts="questions"),
    "group": Job(SMOL, "grpo", True, 32, 96, trl_rows=8, prompts="questions"),
    "0.5B": Job("0.5B", "ppo", False, 64, 128, trl_rows=16),
    "7B": Job("7B", "grpo", True, 32, 128, trl_rows=8),
    "tiny": Job("tiny", "grpo", True, 8, 8, trl_rows=8),
}
USUAL = {"cpu": ["sentiment", "chat", "group"], "cuda": ["0.5B", "7B"]}
RANDOM_PROMPT_TOKENS = 128
STAGES = ("sample", "reward", "reference", "update")


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s in large matmuls, through the faster of torch's two libraries, each timed for a second."""
    size = 2048 if device.type == "cpu" else 8192
    inputs, weight = torch.randn(2, size, size, device=device, dtype=dtype)
    rates = []
    for linear in (torch.nn.functional.linear, matmul.linear)[: 2 if dtype == torch.float32 else 1]:
        linear(inputs, weight, None)[0, 0].item()
        count, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 1:
            linear(inputs, weight, None)[0, 0].item()
            count += 1
        rates.append(2 * size**3 * count / seconds)
    del inputs, weight
    torch.cuda.empty_cache()
    return max(rates)


def measure(job: Job, device: torch.device, old_trl: str | None, alone: bool) -> tuple[list[Metrics], list[Metrics]]:
    def our_turn() -> Metrics:
        before, metrics = matmul_flops(device, dtype), us.iterate()
        return metrics | {"flops": (before + matmul_flops(device, dtype)) / 2}

    def peer() -> Side:
        return Side("trl_side.py", job, old_trl if job.algorithm == "ppo" else None)

    us, dtype, turns = Side("our_side.py", job), hardware.DTYPES[job.precision], range(job.iterations)
    if device.type == "cpu" and not alone:
        them = peer()
        ours, trl = zip(*((our_turn(), them.iterate()) for _ in turns), strict=True)
        return list(ours[1:]), list(trl[1:])
    ours = [our_turn() for _ in turns]
    them = None if alone else peer()  # it starts only now, since a GPU has no room for both
    return ours[1:], [them.iterate() for _ in turns][1:] if them else []


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def show(name: str, job: Job, ours: list[Metrics], trl: list[Metrics]) -> None:
    critics = (
        ". Our critic is a head on the policy, and TRL's a second model, all of which it trains"
        if job.algorithm == "ppo"
        else ""
    )
    print(f"\n{name}: {job.algorithm.upper()}, {'LoRA on all linear layers' if job.lora else 'all weights'}{critics}")
    if trl and job.algorithm == "ppo" and not job.lora and job.precision != "fp32":
        print("  TRL's PPO autocasts only its update, so its rollout is in fp32")
    stages = ", ".join(f"{stage} {median(step[f'time/{stage}'] for step in ours):.1f}" for stage in STAGES)
    print(f"  rlhf: {spread([step['seconds'] for step in ours], '.1f')} s ({stages}), {ours[-1]['peak'] / 1e9:.2f} GB")
    print(
        f"  Our completions have {median(step['length/mean'] for step in ours):.0f} of at most {job.new_tokens} tokens"
    )
    if trl:
        ratios = [peer["seconds"] / step["seconds"] for step, peer in zip(ours, trl, strict=True)]
        print(f"  TRL: {spread([peer['seconds'] for peer in trl], '.1f')} s, {trl[-1]['peak'] / 1e9:.2f} GB")
        print(f"  {spread(ratios, '.2f')} times as fast, in {ours[-1]['peak'] / trl[-1]['peak']:.0%} of the memory")
    update = [step["update_operations"] / step["time/update"] / step["flops"] for step in ours]
    rollout = [
        step["rollout_operations"] / (step["time/sample"] + step["time/reference"]) / step["flops"] for step in ours
    ]
    gflops = spread([step["flops"] / 1e9 for step in ours], ".0f")
    print(f"  Of {gflops} GFLOP/s, the update reaches {spread(update, '.0%')}, the rollout {spread(rollout, '.0%')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"Any of {', '.join(WORKLOADS)}.")
    parser.add_argument("--old_trl", help="The folder with TRL 1.12.")
    parser.add_argument("--reviews", help="Openings of film reviews.")
    parser.add_argument("--questions", help="Prompts for a chat model.")
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--alone", action="store_true", help="Leave TRL out.")
    args, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    names, precision = args.workloads or USUAL[device.type], hardware.choose_precision(args.precision, device)
    if args.iterations < 2:
        parser.error("--iterations must be at least 2, since the first is left out")
    for name in names:
        if name not in WORKLOADS:
            parser.error(f"{name} is no workload")
        if (flag := WORKLOADS[name].prompts) and not Path(getattr(args, flag) or "").is_file():
            parser.error(f"{name} needs a file as --{flag}")
        if WORKLOADS[name].algorithm == "ppo" and not args.alone and not Path(args.old_trl or "-", "trl").is_dir():
            parser.error(f"{name} needs TRL 1.12 in the folder --old_trl, or --alone")
    where = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{where}, {precision}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Each number is the median of {args.iterations - 1} iterations, with their range.", flush=True)
    hardware.keep_freed_memory(True)
    transformers.logging.disable_progress_bar()
    for name in names:
        job = WORKLOADS[name]._replace(precision=precision, iterations=args.iterations)
        with tempfile.TemporaryDirectory() as folder:
            if job.model in SHAPES:
                save_random_model(SHAPES[job.model], model := Path(folder, "model"), device.type)
                save_random_prompts(RANDOM_PROMPT_TOKENS, prompts := Path(folder, "prompts.jsonl"))
                job = job._replace(model=str(model), prompts=str(prompts))
                torch.cuda.empty_cache()
            else:
                job = job._replace(prompts=getattr(args, job.prompts))
            show(name, job, *measure(job, device, args.old_trl, args.alone))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
